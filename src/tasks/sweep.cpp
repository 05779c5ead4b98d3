// The task `sweep`: the registered models as the trials of a search.

#include "shoal/sweep.h"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <limits>
#include <utility>

#include <fmt/format.h>

#include "tasks/recipe.h"
#include "tasks/scorer.h"
#include "tasks/sweep_inputs.h"
#include "tasks/training.h"

namespace shoal::tasks {
namespace {

namespace fs = std::filesystem;

/// In a sweep of version 1, trials on text and images have the preset's recipe whatever the size of the data.
/// Those that are left need the same, to compare with those that are done.
void restore_preset_recipe(Trial& trial) {
  if (trial.run.model.data_notes.contains(kTableKey)) return;
  trial.settings = resolve(trial.choices, trial.origin);
  models::Recipe& recipe = trial.settings.recipe;
  recipe.warmup_steps = models::warmup_steps(recipe, std::numeric_limits<std::int64_t>::max());
}

sweep::Score run_trial(const sweep::Task& task, const SweepInputs& inputs, const Log& log) {
  check_run_outputs(task.folder);
  Trial trial = inputs.read(task);
  if (task.version == 1) restore_preset_recipe(trial);
  RunSettings& settings = trial.settings;
  initialize(trial.run, settings, std::exchange(trial.origin, std::nullopt));
  SavedModel& model = trial.run.model;
  const TrainingData& data = trial.run.data;
  TrainerOptions& options = settings.trainer;
  options.stop_after =
      std::llround(std::ceil(task.share * static_cast<double>(total_steps(options, data.training.size))));
  options.devices = {task.device};
  options.out = task.folder;
  options.resume = true;
  options.on_begin = std::bind_front(save_history, std::cref(trial.run));
  options.log = log;
  options.wait = task.wait;
  NetworkTrainer trainer = make_trainer(model, settings, data.training);
  const TrainingSummary summary = trainer.fit(data.validation);
  if (task.share == 1 && !model.spec.reads_text()) {
    model.network = trainer.model();
    report::save_fit(task.folder, score(model, data.validation, {task.device}, task.wait).fit());
  }
  return {summary.steps, summary.validation.value()};
}

}  // namespace

fs::path folder_of(const SweepOptions& options) {
  return options.out.empty() ? "runs" / options.file.stem() : options.out;
}

sweep::Leaderboard sweep(const SweepOptions& options, const Observer& observer) {
  sweep::Search search = sweep::Search::read(options.file);
  const DeviceLease lease(options.hardware);
  const SweepInputs inputs(search, options.file, EarlierRuns::of_sweep(folder_of(options)), observer.log);
  sweep::SweepOptions sweeping;
  sweeping.out = folder_of(options);
  sweeping.devices = lease.devices();
  sweeping.fingerprint = inputs.fingerprint();
  sweeping.inputs = inputs.fingerprints();
  sweeping.on_change = observer.on_leaderboard;
  sweeping.wait.cancellation = observer.cancellation();
  if (options.hardware.timeout > 0) sweeping.wait.timeout = Seconds(options.hardware.timeout);
  const auto train_trial = [&](const sweep::Task& task) {
    const std::string name = fmt::format("trial {}{}", task.trial,
                                         task.fold ? fmt::format(", fold {}", task.fold->index + 1) : "");
    const auto log = [&](const std::string& line) { observer.log(name + ": " + line); };
    try {
      sweep::Score result = run_trial(task, inputs, [&](const std::string& line) {
        if (line.starts_with("warning")) log(line);
      });
      log(fmt::format("{} after {}.", describe(result.validation), count_of(result.steps, "step")));
      return result;
    } catch (const IoError&) {
      // This ends the sweep, which prints it.
      throw;
    } catch (const Error& error) {
      if (!task.wait.cancellation.cancelled()) log(error.what());
      throw;
    }
  };
  sweep::Leaderboard leaderboard = sweep::run(search, train_trial, sweeping);
  if (leaderboard.best(1).empty())
    fail<Error>("every trial failed. {} has their errors.", (sweeping.out / "leaderboard.csv").string());
  return leaderboard;
}

}  // namespace shoal::tasks
