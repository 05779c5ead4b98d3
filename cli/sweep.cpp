// `shoal sweep`: the built-in models as the trials of a search.

#include "shoal/sweep.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <csignal>
#include <filesystem>

#include <fmt/format.h>

#include "run_setup.h"
#include "scorer.h"
#include "training.h"

namespace shoal::cli {
namespace {

namespace fs = std::filesystem;
using sweep::Standing;

/// Without cross-validation or val-data, this part of the training data validates.
constexpr const char* kDefaultFold = "1/5";
constexpr std::size_t kLiveRows = 10;
constexpr int kDigitsShown = 4;
/// If none of this many trials can start, the mistake is taken to be in what they share.
constexpr std::size_t kMostInspected = 16;

bool has(const auto& settings, std::string name) {
  const bool with_dashes = settings.contains(name);
  std::ranges::replace(name, '-', '_');
  return with_dashes || settings.contains(name);
}

/// Makes sure that all trials validate on the same examples, and never on the test set.
void fix_validation(sweep::Search& search, const fs::path& file) {
  for (const char* name : {"data", "target", "task", "val-data", "val-share", "val-seed", "fold"}) {
    if (has(search.space, name))
      refuse("{}: trials that differ in {} cannot be compared. Move it out of [space].", file.string(), name);
  }
  if (has(search.space, "class-weights") && search.metric == "loss")
    refuse("{}: losses with other class-weights cannot be compared. Set metric = \"accuracy\".",
           file.string());
  const bool is_chosen = has(search.fixed, "val-data") || has(search.fixed, "fold");
  if (is_chosen && search.folds > 1)
    refuse("{}: folds chooses what validates, and so does val-data or fold. Keep one.", file.string());
  if (!is_chosen && search.folds == 1) search.fixed["fold"] = kDefaultFold;
  if (!has(search.fixed, "val-seed")) search.fixed["val-seed"] = "0";
}

std::optional<BuiltIn> origin_of(const Choices& choices) {
  return choices.text("init").empty() ? std::nullopt : std::optional(BuiltIn::load(choices.text("init")));
}

/// Reads the data as `trial` would, and gives its fingerprint.
std::string inspect(Settings trial, const sweep::Search& search, const fs::path& file, LiveText& display) {
  if (search.folds > 1) trial["fold"] = fmt::format("1/{}", search.folds);
  const Choices choices(trial, file);
  const std::optional<BuiltIn> origin = origin_of(choices);
  TrainSettings settings = resolve(choices, origin);
  const auto [model, data] = read_run(settings, choices, origin);
  const bool classifies = model.spec.reads_text() || !kind_of(model).signature(model, "").labels.empty();
  if (search.metric != "loss" && (search.metric != "accuracy" || !classifies))
    refuse("{}: the metric is \"{}\". Choose loss, or for a classifier accuracy.", file.string(),
           search.metric);
  display.log("Data: " + data.description);
  return data.training.fingerprint + ' ' + data.validation.fingerprint;
}

/// Finds the mistakes that would fail every trial, before any runs. Gives the data's fingerprint.
std::string inspect(const sweep::Search& search, const fs::path& file, LiveText& display) {
  std::vector<Settings> trials = search.choices();
  for (Settings& trial : trials) {
    trial.insert(search.fixed.begin(), search.fixed.end());
    std::ignore = Choices(trial, file).over({});
  }
  for (std::size_t next = 1;; ++next) {
    try {
      return inspect(trials[next - 1], search, file, display);
    } catch (const InvalidArgument&) {
      if (next == std::min(trials.size(), kMostInspected)) throw;
    }
  }
}

sweep::Score run_trial(const sweep::Task& task, const fs::path& file, const Log& log) {
  Settings given = task.settings;
  if (task.fold) given["fold"] = fmt::format("{}/{}", task.fold->index + 1, task.fold->count);
  const Choices choices(given, file);
  const std::optional<BuiltIn> origin = origin_of(choices);
  TrainSettings settings = resolve(choices, origin);
  auto [model, data] = prepare_run(settings, choices, origin);
  const models::Recipe& recipe = settings.recipe;
  const std::int64_t steps = total_steps(
      {.batch = recipe.batch, .steps = recipe.steps, .epochs = recipe.epochs}, data.training.size);
  NetworkTrainer trainer =
      make_trainer(model, settings, data.training,
                   {.stop_after = std::llround(std::ceil(task.share * static_cast<double>(steps))),
                    .devices = {task.device},
                    .out = task.folder,
                    .resume = true,
                    .log = log,
                    .wait = task.wait});
  const TrainingSummary summary = trainer.fit(data.validation);
  if (task.share == 1 && !model.spec.reads_text()) {
    model.network = trainer.model();
    report::save_fit(task.folder, score(model, data.validation, {task.device}, task.wait).fit());
  }
  return {summary.steps, summary.validation.value()};
}

/// The errors are too long for a column.
std::string table_of(const sweep::Leaderboard& leaderboard, std::size_t most_rows) {
  TextTable rows = leaderboard.cells(kDigitsShown);
  rows.resize(std::min(rows.size(), most_rows + 1));
  for (auto& row : rows) row.pop_back();
  return format_table(rows);
}

std::string tally_of(const sweep::Leaderboard& leaderboard) {
  std::map<Standing::State, int> counts;
  for (const Standing& standing : leaderboard.standings) ++counts[standing.state];
  std::vector<std::string> parts;
  for (const auto& [state, count] : counts) parts.push_back(fmt::format("{} {}", count, to_string(state)));
  return fmt::format("{}: {}.", count_of(std::ssize(leaderboard.standings), "trial"), fmt::join(parts, ", "));
}

}  // namespace

int run_sweep(const SweepArguments& arguments, const Hardware& hardware) {
  std::signal(SIGPIPE, SIG_IGN);
  const fs::path file = arguments.file;
  sweep::Search search = sweep::Search::read(file);
  fix_validation(search, file);
  sweep::SweepOptions options{.out = arguments.out.empty() ? "runs" / file.stem() : fs::path(arguments.out),
                              .devices = hardware.start()};
  LiveText display;
  options.fingerprint = inspect(search, file, display);
  const StopSignals signals;
  options.wait.cancellation = signals.token();
  if (hardware.timeout_seconds > 0) options.wait.timeout = Seconds(hardware.timeout_seconds);
  options.on_change = [&](const sweep::Leaderboard& leaderboard) {
    display.show(table_of(leaderboard, kLiveRows) + tally_of(leaderboard));
  };
  const auto train = [&](const sweep::Task& task) {
    const std::string name = fmt::format("trial {}{}", task.trial,
                                         task.fold ? fmt::format(", fold {}", task.fold->index + 1) : "");
    const auto log = [&](const std::string& line) { display.log(name + ": " + line); };
    try {
      sweep::Score result = run_trial(task, file, [&](const std::string& line) {
        if (line.starts_with("warning")) log(line);
      });
      log(fmt::format("{} after {}.", describe(result.validation), count_of(result.steps, "step")));
      return result;
    } catch (const Error& error) {
      if (!task.wait.cancellation.cancelled()) log(error.what());
      throw;
    }
  };

  try {
    const sweep::Leaderboard leaderboard = sweep::run(search, train, options);
    display.show("");
    print_result(table_of(leaderboard, leaderboard.standings.size()));
    const std::string csv = (options.out / "leaderboard.csv").string();
    if (leaderboard.best(1).empty())
      throw Error(fmt::format("every trial failed. {} has their errors.", csv));
    display.log(fmt::format("{} Saved {}. The best is {}.", tally_of(leaderboard), csv,
                            leaderboard.standings.front().runs.front().string()));
    return 0;
  } catch (const Cancelled& stop) {
    display.log(fmt::format("{} To go on, run the same command again.", stop.what()));
    return signals.received();
  }
}

}  // namespace shoal::cli
