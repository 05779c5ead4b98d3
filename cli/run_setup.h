#pragma once

// From the user's choices to a model and its data, for `train` and for each trial of `sweep`.

#include <optional>
#include <string>

#include "data_kind.h"

namespace shoal::cli {

// `origin` is the model that --init names.

/// The choices over the defaults of their model.
TrainSettings resolve(const Choices& choices, const std::optional<BuiltIn>& origin);

struct PreparedRun {
  BuiltIn model;
  TrainingData data;
};
/// Reads the data, and may fit the `settings` that are no choices to it. The model has no weights yet.
PreparedRun read_run(TrainSettings& settings, const Choices& choices, const std::optional<BuiltIn>& origin);
/// The same, with first weights.
PreparedRun prepare_run(TrainSettings& settings, const Choices& choices,
                        const std::optional<BuiltIn>& origin);

/// "loss 0.3012, accuracy 89.10%".
std::string describe(const Evaluation& validation);

}  // namespace shoal::cli
