#pragma once

// Which examples validate, and how a model remembers them.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tasks/data_kind.h"

namespace shoal::tasks {

/// Whether some of it can be read only once.
bool has_pipe(const Paths& data);
/// Whether the config.toml of `run`, which is a folder or its model.safetensors, names these very files.
bool names_same_data(const std::filesystem::path& run, const Paths& data);

/// What a model's training held out.
struct SavedHoldout {
  data::Holdout holdout;
  /// Of those examples.
  std::string fingerprint;
};
/// Nothing if the data had its own part that validates, or there was --val-data.
std::optional<SavedHoldout> saved_holdout(const SavedModel& model);

/// What the flags leave open comes from `model`, if that has trained weights. None if there is --val-data.
data::Holdout holdout_of(const RunSettings& settings, const SavedModel& model);
/// Throws if either part is empty. Notes in `model` which examples were held out, if any were.
void accept_split(const TrainingData& data, const RunSettings& settings, bool held_out, SavedModel& model);

/// Adds a note to `model` of which examples of `validation` are not scored, since its starting weights
/// trained on them.
void note_unscored(SavedModel& model, const Source& validation, const std::vector<bool>& unscored);
/// Those, or nothing if `model` has no such note on this `validation`.
std::optional<std::vector<bool>> noted_unscored(const SavedModel& model, const Source& validation);
/// `validation` without the examples that `model` notes.
Source scored_part(const SavedModel& model, const Source& validation);

/// Equal for models that, trained on one file, validate on the same examples of it, however they prepare
/// them.
std::string split_of(const SavedModel& model);

/// The examples that the training of `model` held out, if `options` name its data and do not ask for all;
/// or else all.
Source held_out_or_all(const EvaluateOptions& options, const SavedModel& model, const Log& log);
/// The same for the `members` of an ensemble, as `reader` prepares them. Throws if members that were trained
/// on this data held out different examples.
Source held_out_or_all(const EvaluateOptions& options, const SavedModel& reader,
                       const std::vector<const SavedModel*>& members, const Log& log);

}  // namespace shoal::tasks
