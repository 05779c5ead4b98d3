#include "run/run_folder.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <system_error>
#include <utility>

#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "base/log.h"
#include "run/settings_file.h"

namespace shoal {
namespace detail {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;

constexpr const char* kMetrics = "metrics.jsonl";
constexpr const char* kModel = "model.safetensors";
/// The command writes it.
constexpr const char* kHistory = "examples.digests";
constexpr const char* kCheckpoints = "checkpoints";
constexpr const char* kPlannedSteps = "planned_steps";
/// The speed of single steps is mostly noise.
constexpr std::chrono::milliseconds kThroughputInterval{250};

bool holds(const fs::path& folder, const char* name) {
  std::error_code ignored;
  return fs::exists(folder / name, ignored);
}

/// Removes the temporary files of saves that were killed, and nothing that a user put there.
void remove_partial_files(const fs::path& folder) {
  std::error_code ignored;
  for (const fs::path& place : {folder, folder / kCheckpoints}) {
    for (const fs::directory_entry& entry : fs::directory_iterator(place, ignored)) {
      const fs::path target = entry.path().stem().stem();
      const bool ours = place != folder || target == kConfigFile || target == kSummaryFile ||
                        target == kFitFile || target == kModel || target == kHistory;
      if (ours && entry.path().extension() == kPartialExtension) fs::remove(entry.path(), ignored);
    }
  }
}

/// Calls `visit(line, end)` for the whole lines of `metrics`, until it returns false. A line without a step
/// is null.
void for_each_line(std::string_view metrics, const auto& visit) {
  for (std::size_t start = 0, end = 0; (end = metrics.find('\n', start)) != std::string_view::npos;
       start = end + 1) {
    const Json line = Json::parse(metrics.substr(start, end - start), nullptr, /*allow_exceptions=*/false);
    if (!visit(line.contains("step") && line["step"].is_number_integer() ? line : Json(), end + 1)) return;
  }
}

/// How many bytes of whole lines `metrics` has before the first one past `step`, and the last of those lines.
std::pair<std::size_t, Json> lines_through(std::string_view metrics, std::int64_t step) {
  std::pair<std::size_t, Json> found{0, Json::object()};
  for_each_line(metrics, [&](const Json& line, std::size_t end) {
    if (!line.is_null() && line["step"] > step) return false;
    found.first = end;
    if (!line.is_null()) found.second = line;
    return true;
  });
  return found;
}

/// The last `count` losses that were logged up to `step`.
std::vector<double> losses_up_to(const std::map<std::int64_t, double>& losses, std::int64_t step,
                                 std::size_t count) {
  std::vector<double> last;
  for (auto next = losses.upper_bound(step); next != losses.begin() && last.size() < count;)
    last.push_back((--next)->second);
  return last;
}

/// A user may have added comments or settings to the file, or put one of their own in its place.
void keep_edited_config(const fs::path& file, const Log& log) {
  if (!fs::exists(file) || is_as_written(file)) return;
  fs::path kept;
  for (int number = 1; kept.empty() || fs::exists(kept); ++number)
    kept = file.parent_path() / fmt::format("config.edited-{}.toml", number);
  fs::rename(file, kept);
  log(fmt::format("{} was edited by hand, and is kept as {}.", file.string(), kept.filename().string()));
}

void log_changes(const Settings& before, const Settings& now, const Log& log) {
  const auto text = [](const Settings& settings, const std::string& key) {
    return settings.contains(key) ? shoal::to_string(settings.at(key)) : "unset";
  };
  Settings all = now;
  all.insert(before.begin(), before.end());
  for (const auto& [key, value] : all) {
    // A switch that an earlier release lacked was off.
    if (!before.contains(key) && value == Setting(false)) continue;
    if (text(before, key) != text(now, key))
      log(fmt::format("{} changes from {} to {}.", key, text(before, key), text(now, key)));
  }
}

/// To a line or a summary, or with `kValidationTags` to the scalars of an event.
void add_validation(auto& figures, const Evaluation& validation, const std::string& prefix = "val_") {
  figures[prefix + "loss"] = validation.loss;
  for (const auto& [name, value] : validation.metrics) figures[prefix + name] = value;
}

}  // namespace

RunFolder::RunFolder(fs::path path, IfExists if_exists)
    : path_(std::move(path)),
      checkpoints_(path_ / kCheckpoints),
      finished_(holds(path_, kSummaryFile)),
      overwrites_(if_exists == IfExists::overwrite) {
  const bool is_run = checkpoints_.newest_step() || never_stepped() ||
                      (holds(path_, kMetrics) && !read_events(path_).empty());
  if (is_run && (if_exists != IfExists::refuse || never_stepped())) return;
  for (const char* name : {kModel, kCheckpoints, kMetrics, kSummaryFile, kConfigFile}) {
    if (!holds(path_, name)) continue;
    if (is_run) {
      fail(
          "{} already holds a run: it has {}. Continue it with --resume, start again with --overwrite, or "
          "choose another folder.",
          path_.string(), name);
    }
    fail(
        "{} has a {} that is not a run's, and that training would replace. Move it, or choose another "
        "folder.",
        path_.string(), name);
  }
}

void RunFolder::clear() {
  // The folder is a run's for as long as it has metrics, so a crash in between leaves one that can be
  // overwritten.
  for (const char* name : {kSummaryFile, kFitFile, kModel, kHistory}) fs::remove(path_ / name);
  if (holds(path_, kMetrics)) fs::resize_file(path_ / kMetrics, 0);
  checkpoints_.clear();
  remove_events(path_);
  finished_ = overwrites_ = false;
}

std::optional<std::int64_t> RunFolder::newest_checkpoint_in(const fs::path& path) {
  return CheckpointStore(path / kCheckpoints).newest_step();
}

bool RunFolder::has_results() const {
  std::error_code missing;
  return (fs::file_size(path_ / kMetrics, missing) > 0 && !missing) || holds(path_, kModel);
}

bool RunFolder::never_stepped() const {
  // Without a checkpoint, only the empty metrics show that the files are from a run whose first save failed.
  const std::optional<std::int64_t> newest = checkpoints_.newest_step();
  return (newest ? *newest == 0 : holds(path_, kMetrics)) && !has_results();
}

std::optional<Checkpoint> RunFolder::load_checkpoint(const Log& log, const NamedArrays& spare) const {
  if (overwrites_ || never_stepped()) return std::nullopt;
  std::optional<Checkpoint> checkpoint = checkpoints_.load(log, spare);
  if (!checkpoint && has_results()) {
    fail(
        "cannot resume {}: its checkpoints are gone. Restore them, or train in another folder; --init starts "
        "from a run's final weights.",
        path_.string());
  }
  return checkpoint;
}

std::optional<std::int64_t> RunFolder::planned_steps_if_stopped() const {
  if (!finished_) return std::nullopt;
  const Json summary = Json::parse(read_file(path_ / kSummaryFile), nullptr, /*allow_exceptions=*/false);
  if (!summary.contains(kPlannedSteps) || !summary[kPlannedSteps].is_number_integer()) return std::nullopt;
  return summary[kPlannedSteps].get<std::int64_t>();
}

void RunFolder::begin(std::int64_t step, const Settings& settings, const Settings& defaults, const Log& log) {
  if (overwrites_) clear();
  // The metrics come first, since they show that the other files are a run's.
  File metrics = File::open_to_write(path_ / kMetrics);
  if ((step > 0 || has_results()) && holds(path_, kConfigFile)) {
    Settings before = read_settings(path_ / kConfigFile);
    before.insert(defaults.begin(), defaults.end());
    log_changes(before, settings, log);
  }
  remove_partial_files(path_);
  checkpoints_.set_aside_after(step);
  keep_edited_config(path_ / kConfigFile, log);
  write_settings(path_ / kConfigFile, settings);
  const auto [length, last] = lines_through(read_file(path_ / kMetrics), step);
  metrics.truncate(length);
  recorded_ = last.value("step", std::int64_t{0});
  validated_ = last.contains("val_loss") ? recorded_ : 0;
  metrics_.emplace(std::move(metrics));
  events_.emplace(path_, step);
}

Scalars RunFolder::measure_throughput(std::int64_t examples, std::chrono::duration<double> least) {
  const auto now = std::chrono::steady_clock::now();
  if (!paced_) paced_ = {now, examples};
  const std::chrono::duration<double> elapsed = now - paced_->first;
  if (elapsed < least || examples <= paced_->second) return {};
  const std::int64_t before = std::exchange(*paced_, {now, examples}).second;
  return {{kThroughputTag, static_cast<double>(examples - before) / elapsed.count()}};
}

void RunFolder::record(const StepReport& report, bool is_last) {
  if (report.step <= recorded_) return;
  recorded_ = report.step;
  Json line = {
      {"step", report.step}, {"loss", report.loss}, {"epoch", report.epoch}, {"examples", report.examples}};
  for (const auto& [name, value] : report.metrics) line["train_" + name] = value;
  if (report.validation) add_validation(line, *report.validation);
  // Unbuffered: a write costs microseconds, and whoever follows the file sees each step as it ends.
  metrics_.value().write(bytes_of(line.dump() + '\n'));
  Scalars scalars =
      measure_throughput(report.examples, is_last ? decltype(kThroughputInterval)() : kThroughputInterval);
  scalars[kLossTag] = report.loss;
  for (const auto& [name, value] : report.metrics) scalars.emplace(kTrainingTags + name, value);
  if (report.validation) {
    add_validation(scalars, *report.validation, kValidationTags);
    validated_ = report.step;
  }
  events_.value().add(report.step, scalars);
}

bool RunFolder::lacks_validation(std::int64_t step) const {
  if (metrics_) return step > 0 && recorded_ == step && validated_ != step;
  const Json last =
      holds(path_, kMetrics) ? lines_through(read_file(path_ / kMetrics), step).second : Json::object();
  return last.contains("step") && last["step"] == step && !last.contains("val_loss");
}

void RunFolder::record_late(std::int64_t step, const Evaluation& validation) {
  if (!lacks_validation(step)) return;
  const std::string metrics = read_file(path_ / kMetrics);
  Json line = lines_through(metrics, step).second;
  add_validation(line, validation);
  // The new line is longer, and takes the old one's place in one write.
  metrics_.value().seek(lines_through(metrics, step - 1).first);
  metrics_->write(bytes_of(line.dump() + '\n'));
  Scalars scalars;
  add_validation(scalars, validation, kValidationTags);
  events_.value().add(step, scalars);
  validated_ = step;
}

void RunFolder::record_group(std::int64_t step, int workers, std::int64_t recoveries) {
  events_.value().add(step, {{kWorkersTag, workers}, {kRecoveriesTag, recoveries}});
}

void RunFolder::save_checkpoint(Checkpoint checkpoint, const std::vector<std::string>& fixed) {
  metrics_.value().sync();
  checkpoints_.save(std::move(checkpoint), fixed);
}

std::int64_t RunFolder::roll_back_from(std::int64_t step) {
  if (step == checkpoints_.finished_step()) return step;
  const std::int64_t kept = checkpoints_.newest_step(step).value_or(step);
  checkpoints_.set_aside_after(kept);
  return kept;
}

bool RunFolder::is_worse_than_finished(std::int64_t step) const {
  const std::optional<std::int64_t> finished = checkpoints_.finished_step();
  if (!finished || step <= *finished) return false;
  std::map<std::int64_t, double> losses;
  for_each_line(read_file(path_ / kMetrics), [&](const Json& line, std::size_t /*end*/) {
    if (line.contains("loss") && line["loss"].is_number()) losses[line["step"]] = line["loss"];
    return true;
  });
  // The loss of the step after a checkpoint is that of its very weights.
  const std::vector<double> before = losses_up_to(losses, *finished + 1, 20);
  if (before.empty()) return false;
  // Only a loss that noise cannot explain counts, and one that is worse than the run's first.
  const auto [lowest, highest] = std::ranges::minmax(before);
  const double ruined =
      std::max(highest + std::max(std::abs(highest), 2 * (highest - lowest)), losses.begin()->second);
  return std::ranges::min(losses_up_to(losses, step + 1, 2)) > ruined;
}

std::optional<std::int64_t> RunFolder::roll_back_to_healthy() {
  std::optional<std::int64_t> step = checkpoints_.newest_step();
  while (step && is_worse_than_finished(*step)) step = checkpoints_.newest_step(*step);
  if (step) checkpoints_.set_aside_after(*step);
  return checkpoints_.newest_step();
}

void RunFolder::save_model(const Weights& weights) const { save_weights(path_ / kModel, weights); }

void RunFolder::save_summary(const TrainingSummary& summary, std::optional<std::int64_t> planned_steps) {
  Json object = {{"steps", summary.steps},
                 {"examples", summary.examples},
                 {"val_loss", nullptr},
                 {"val_accuracy", nullptr}};
  if (summary.validation) add_validation(object, *summary.validation);
  if (summary.best_step) object["best_step"] = *summary.best_step;
  if (planned_steps) object[kPlannedSteps] = *planned_steps;
  object["workers"] = summary.workers;
  object["bytes_sent"] = summary.bytes_sent;
  object["recoveries"] = summary.recoveries;
  object["input_seconds"] = summary.input_seconds;
  object["compute_seconds"] = summary.compute_seconds;
  object["waiting_seconds"] = summary.waiting_seconds;
  for (const WorkerTimes& times : summary.workers > 1 ? summary.worker_times : std::vector<WorkerTimes>()) {
    object["worker_times"].push_back({{"rank", times.rank},
                                      {"input_seconds", times.input_seconds},
                                      {"compute_seconds", times.compute_seconds},
                                      {"waiting_seconds", times.waiting_seconds}});
  }
  if (summary.servers) {
    object["staleness"] = summary.servers->staleness;
    object["late_gradients"] = summary.servers->late_gradients;
    object["lost_updates"] = summary.servers->lost_updates;
  }
  // With early stopping, the figures may be those of an earlier step.
  if (!finished_ && summary.validation && validated_ != summary.steps &&
      summary.best_step.value_or(summary.steps) == summary.steps) {
    Scalars scalars;
    add_validation(scalars, *summary.validation, kValidationTags);
    events_.value().add(summary.steps, scalars);
  }
  replace_file(path_ / kSummaryFile, object.dump(2) + '\n');
  finished_ = true;
  checkpoints_.set_finished_step(std::nullopt);
}

void RunFolder::mark_unfinished() {
  if (!std::exchange(finished_, false)) return;
  checkpoints_.set_finished_step(checkpoints_.newest_step());
  std::error_code ignored;
  for (const char* name : {kSummaryFile, kFitFile}) fs::remove(path_ / name, ignored);
}

}  // namespace detail

Weights load_run(const std::filesystem::path& folder, const Log& log) {
  if (std::error_code error; !std::filesystem::is_directory(folder, error)) {
    detail::fail("cannot read the run {}: {}. Pass the folder that training wrote.", folder.string(),
                 error ? error.message() : "it is not a folder");
  }
  const bool has_model = detail::holds(folder, detail::kModel);
  if (!has_model || !detail::holds(folder, detail::kSummaryFile)) {
    const Log warn = detail::log_or_default(log);
    const detail::CheckpointStore store(folder / detail::kCheckpoints);
    // An extension that has come to nothing leaves the finished run's weights.
    if (auto checkpoint = store.load(warn);
        checkpoint && (!has_model || checkpoint->step != store.finished_step())) {
      warn(fmt::format("{} is unfinished; using its checkpoint of step {}.", folder.string(),
                       checkpoint->step));
      return std::move(checkpoint->model);
    }
  }
  if (!has_model) {
    detail::fail("{} holds neither {} nor a checkpoint. Pass the folder that training wrote.",
                 folder.string(), detail::kModel);
  }
  return open_weights(folder / detail::kModel);
}

}  // namespace shoal
