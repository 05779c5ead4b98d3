#pragma once

// What the commands need from each kind of data: text, images and tables.

#include <string>
#include <vector>

#include "built_in.h"
#include "commands.h"
#include "output.h"
#include "train_settings.h"

namespace shoal::cli {

struct TrainingData {
  data::Source<data::Examples> training, validation;
  /// Whole sentences, on one line or more.
  std::string description;
};

class DataKind {
 public:
  virtual ~DataKind() = default;

  /// Sets the sizes of `model` that follow from the data, unless it has them from --init. It may fit the
  /// settings that the user did not choose to the data. It prints and writes nothing, so every worker calls
  /// it.
  virtual TrainingData read_training(TrainSettings& settings, const Choices& choices,
                                     BuiltIn& model) const = 0;

  [[nodiscard]] virtual data::Source<data::Examples> read_scored(const EvalArguments& arguments,
                                                                 const BuiltIn& model) const = 0;

  /// What to report of a model that had `evaluation` on `source`: by default, loss and accuracy.
  [[nodiscard]] virtual Figures scores(const BuiltIn& model, const data::Source<data::Examples>& source,
                                       const Evaluation& evaluation, const EvaluationOptions& options) const;

  /// Prints CSV.
  virtual void predict(const PredictArguments& arguments, const BuiltIn& model,
                       const EvaluationOptions& options) const = 0;
};

const DataKind& text_kind();
const DataKind& image_kind();

const DataKind& kind_to_train(const TrainSettings& settings, const BuiltIn& model);
/// What a trained model reads.
const DataKind& kind_of(const BuiltIn& model);

EvaluationOptions scoring_options(const BuiltIn& model, std::vector<Device> devices, const WaitLimit& wait);

}  // namespace shoal::cli
