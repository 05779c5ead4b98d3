#pragma once

// From the user's choices to a model and its data, for `train` and for each trial of `sweep`.

#include <filesystem>
#include <optional>
#include <string>

#include "shoal/training_history.h"
#include "tasks/earlier_runs.h"
#include "tasks/model_set.h"

namespace shoal::tasks {

/// The model that --init names.
struct Origin : SavedModel {
  static Origin load(const std::filesystem::path& path, const Log& log, const Loading& loading = {}) {
    return {load_one(path, log, loading), path};
  }

  /// Where it was read from.
  std::filesystem::path path;
  /// Whether it is the run's own checkpoint, which stands in for that model on a resume.
  bool is_resumed = false;
};

/// The choices over the defaults of their model.
RunSettings resolve(const Choices& choices, const std::optional<Origin>& origin);

struct PreparedRun {
  SavedModel model;
  TrainingData data;
  /// Of the starting weights, and then of this run.
  data::TrainingHistory history;
};
/// Reads the data, and fits the `settings` that are no choices to it. Examples that `origin` was trained on
/// do not validate, which may leave none. The model has no weights yet.
PreparedRun read_run(RunSettings& settings, const Choices& choices, const std::optional<Origin>& origin,
                     const EarlierRuns& earlier);
/// Throws if no example is left to validate.
void check_validates(const TrainingData& data);
/// Checks that, and gives the model its first weights.
void initialize(PreparedRun& run, const RunSettings& settings, const std::optional<Origin>& origin);

/// Throws if what the task adds to a run folder would destroy another file.
void check_run_outputs(const std::filesystem::path& folder);
/// Writes the history to the folder that a trainer has opened, unless an earlier start of this run has.
void save_history(const PreparedRun& run, const std::filesystem::path& folder, std::int64_t steps_done);

/// "loss 0.3012, accuracy 89.10%".
std::string describe(const Evaluation& validation);

}  // namespace shoal::tasks
