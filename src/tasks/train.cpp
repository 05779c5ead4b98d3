#include <algorithm>
#include <filesystem>
#include <functional>
#include <optional>
#include <utility>

#include <fmt/format.h>

#include "tasks/hardware.h"
#include "tasks/profile.h"
#include "tasks/run_setup.h"
#include "tasks/scorer.h"
#include "tasks/training.h"

namespace shoal::tasks {
namespace {

namespace fs = std::filesystem;

bool has_stepped(const fs::path& run) {
  std::error_code missing;
  return fs::file_size(run / "metrics.jsonl", missing) > 0 && !missing;
}

/// The model that --init names. A resumed run has taken its weights already, and needs that folder no more.
std::optional<Origin> load_origin(const TrainOptions& options, const Choices& choices, const Log& log) {
  const std::string init = choices.text("init");
  if (init.empty()) return std::nullopt;
  if (!options.resume || !has_stepped(options.out)) return Origin::load(init, log, {choices.text("base")});
  const std::string began_from = Choices({.out = options.out, .resume = true}).text("init");
  if (began_from.empty() ||
      fs::weakly_canonical(fs::absolute(began_from)) != fs::weakly_canonical(fs::absolute(init))) {
    fail("cannot resume {}: it did not start from --init {}. Leave that out, or train in another folder.",
         options.out.string(), init);
  }
  try {
    Origin own = Origin::load(options.out, [](const std::string& /*line*/) {}, {choices.text("base")});
    own.is_resumed = true;
    return own;
  } catch (const InvalidArgument&) {
    if (!choices.text("base").empty()) throw;
    // The trainer says what is wrong with the checkpoints.
    return Origin::load(init, log);
  }
}

/// A config file may hold every setting, but one that is given directly and does nothing is a mistake.
void check_all_take_effect(const Settings& given, const RunSettings& settings) {
  const SettingsTable<RunSettings>& table = run_settings();
  for (const auto& row : table.rows()) {
    if (!given.contains(row.name) || table.applies(row, settings)) continue;
    const std::string& other = row.only_with.front();
    fail("--{} has no effect on the {} {}. Leave it out, or pass --{} {}.", row.name, other,
         to_string(table.find(other)->get(settings)), other, row.only_with.at(1));
  }
  if (given.contains("schedule") && settings.trainer.mesh.data == 0 && !settings.plans_mesh)
    fail("--schedule orders the passes of a pipeline. Leave it out, or pass --mesh pipe=N.");
}

void check_base(const TrainOptions& options, const RunSettings& settings) {
  if (settings.base.empty()) return;
  const auto whole = [](const fs::path& path) {
    return (fs::weakly_canonical(fs::absolute(path)) / "").string();
  };
  if (whole(settings.base).starts_with(whole(options.out)))
    fail("--out {} holds the weights that the adapters are for, which have to stay. Choose another folder.",
         options.out.string());
  if (options.settings.contains("base") &&
      whole(to_string(options.settings.at("base"))) != whole(settings.base))
    fail(
        "--base is for a run with adapters whose weights have moved. Leave it out, and name the model with "
        "--init.");
}

/// One worker speaks for the job.
bool speaks() { return process_index() == 0; }

/// A resumed run keeps its mesh unless other devices are asked for. The trainer knows its shards, and chooses
/// anew for another mesh.
void leave_saved_layout(const TrainOptions& options, std::int64_t devices, TrainerOptions& trainer) {
  if (!options.config.empty()) return;
  if (!options.settings.contains("shards") && has_stepped(options.out)) trainer.shards = 0;
  Mesh& mesh = trainer.mesh;
  if (options.settings.contains("mesh") || mesh.data * mesh.tensor * mesh.pipe == devices) return;
  mesh = {.zero = mesh.zero, .schedule = mesh.schedule};
}

void announce(const RunSettings& settings, const PreparedRun& run, const NetworkTrainer& trainer,
              const Log& log) {
  const TrainerOptions& options = settings.trainer;
  log(fmt::format("Data: {}", run.data.description));
  models::Spec plain = run.model.spec;
  plain.lora = {};
  const std::int64_t parameters = models::parameter_count(plain);
  log(fmt::format("Model: {} with {}.", settings.init.empty() ? settings.model : plain.kind,
                  count_of(parameters, "parameter")));
  if (const std::int64_t rank = run.model.spec.lora.rank; rank > 0)
    log(fmt::format("  Those stay frozen, and {} in adapters of rank {} train.",
                    count_of(models::parameter_count(run.model.spec) - parameters, "parameter"), rank));
  log(fmt::format("Training {} in batches of {}, cut into {}, on {}{} of {}.",
                  count_of(trainer.total_steps(), "step"), options.batch, count_of(trainer.shards(), "shard"),
                  process_count() > 1 ? fmt::format("{} workers, this one with ", process_count()) : "",
                  count_of(std::ssize(options.devices), "device"),
                  count_of(options.devices.front().threads(), "thread")));
  if (trainer.remat() && !options.remat)
    log("To fit the memory, each block is computed again in the backward pass.");
  if (const Mesh& mesh = options.mesh; mesh.splits_state()) {
    log(fmt::format("Mesh: {}{}.", mesh.data == 0 ? "all devices as replicas" : mesh.sizes(),
                    mesh.zero == Zero::none ? "" : ", with zero " + mesh.zero.name()));
  } else if (options.strategy == TrainingStrategy::sync && trainer.shards() < process_count()) {
    log(fmt::format(
        "warning: with fewer shards than workers, some have nothing to compute. Pass --shards {}.",
        process_count()));
  }
}

void log_summary(const TrainingSummary& summary, const NetworkTrainer& trainer, const fs::path& out,
                 const Log& log) {
  if (summary.best_step) {
    log(fmt::format("{} after step {}. The weights of step {} validated best, and are kept.",
                    summary.steps < trainer.total_steps() ? "Stopped early" : "Finished", summary.steps,
                    *summary.best_step));
  }
  if (summary.servers && summary.servers->late_gradients > 0) {
    log(fmt::format("{} came too late. Their examples were trained on afterwards.",
                    count_of(summary.servers->late_gradients, "gradient")));
  }
  log(fmt::format("Saved {}. On held-out data: {}.", out.string(), describe(summary.validation.value())));
}

/// The scores of the final weights. It keeps those that a report draws in the run folder.
Figures final_scores(const PreparedRun& run, const Evaluation& validation, const TrainerOptions& options,
                     ByteCount device_memory) {
  Figures scores = figures_of(validation);
  if (const std::optional<double> baseline = baseline_accuracy(run.model, run.data.validation)) {
    options.log(describe_baseline(run.model, *baseline));
    append(scores, baseline_figures(baseline));
  }
  if (device_memory.bytes > 0) {
    const auto peak = [](const Device& device) { return device.memory().peak; };
    options.log(fmt::format("The fullest device held {} of its {}.",
                            ByteCount{peak(std::ranges::max(options.devices, {}, peak))}.rounded(),
                            device_memory.rounded()));
  } else if (!run.model.spec.reads_text()) {
    // These take the whole model on one device.
    const Scorer scorer = score(run.model, run.data.validation, options.devices, options.wait);
    report::save_fit(options.out, scorer.fit());
    append(scores, scorer.table_figures());
  }
  return scores;
}

}  // namespace

Figures train(const TrainOptions& options, const Observer& observer) {
  const Log& log = observer.log;
  if (options.out.empty()) fail("--out is empty. Name a folder for the run.");
  if (options.resume && options.overwrite) fail("--overwrite excludes --resume. Keep one.");
  const fs::path trace = options.out / "trace.json";
  if (options.profile) check_output(trace, kTraceKind);
  check_run_outputs(options.out);
  join_job(options.hardware, log);
  const Choices choices(options);
  const DeviceLease lease(options.hardware, choices.mesh_devices());
  std::optional<Origin> origin = load_origin(options, choices, log);
  RunSettings settings = resolve(choices, origin);
  check_all_take_effect(options.settings, settings);
  check_base(options, settings);
  if (options.resume)
    leave_saved_layout(options, std::ssize(lease.devices()) * process_count(), settings.trainer);
  if (speaks()) settings.trainer.log = log;
  settings.trainer.devices = lease.devices();
  PreparedRun run =
      read_run(settings, choices, origin, options.resume ? EarlierRuns::of_run(options.out) : EarlierRuns());
  initialize(run, settings, std::exchange(origin, std::nullopt));

  settings.trainer.out = options.out;
  settings.trainer.resume = options.resume;
  settings.trainer.overwrite = options.overwrite;
  settings.trainer.on_begin = std::bind_front(save_history, std::cref(run));
  settings.trainer.log = log;
  settings.trainer.wait = lease.wait(observer.cancellation());
  NetworkTrainer trainer = make_trainer(run.model, settings, run.data.training);
  run.model.network = {};
  if (speaks()) announce(settings, run, trainer, log);
  observer.on_progress({trainer.steps_done(), trainer.total_steps()});
  std::optional<Profiler> profiler;
  trainer.on_step([&](const StepReport& report) {
    if (!speaks()) return;
    // The first step compiles and touches its memory for the first time.
    if (options.profile && !profiler) profiler.emplace();
    // Early stopping validates often; metrics.jsonl has those figures.
    if (report.validation && settings.trainer.patience == 0)
      log(fmt::format("step {}: validation {}", report.step, describe(*report.validation)));
    try {
      observer.on_progress({report.step, trainer.total_steps(), report.loss});
    } catch (...) {
      // This is how Ctrl-C arrives while Python runs the observer. In a job, saving would take all processes.
      if (process_count() == 1) trainer.save_checkpoint();
      throw;
    }
  });

  TrainingSummary summary;
  try {
    summary = trainer.fit(run.data.validation);
  } catch (const Cancelled&) {
    if (profiler) report_profile(*profiler, trace, log);
    throw;
  }
  if (!speaks()) return {};
  log_summary(summary, trainer, options.out, log);
  if (profiler) report_profile(*profiler, trace, log);
  run.model.network = trainer.model();
  Figures figures{{"steps", summary.steps}};
  for (const auto& [name, value] :
       final_scores(run, summary.validation.value(), settings.trainer, options.hardware.device_memory))
    figures.emplace_back("val_" + name, value);
  return figures;
}

}  // namespace shoal::tasks
