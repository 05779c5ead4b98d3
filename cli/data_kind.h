#pragma once

// What the commands need from each kind of data: text, images and tables.

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "built_in.h"
#include "commands.h"
#include "output.h"
#include "shoal/data.h"
#include "shoal/ensemble.h"
#include "train_settings.h"

namespace shoal::cli {

using Source = data::Source<data::Examples>;

struct TrainingData {
  Source training, validation;
  /// Whole sentences, on one line or more.
  std::string description;
  /// See `data::Fold`.
  std::int64_t overlap = 0;
};

class Predictor;

class DataKind {
 public:
  virtual ~DataKind() = default;

  /// Sets the sizes of `model` that follow from the data, unless it has them from --init. It may fit the
  /// settings that the user did not choose to the data. It prints and writes nothing, so every worker calls
  /// it.
  virtual TrainingData read_training(TrainSettings& settings, const Choices& choices,
                                     BuiltIn& model) const = 0;

  [[nodiscard]] virtual Source read_scored(const EvalArguments& arguments, const BuiltIn& model) const = 0;

  /// Throws, with `name`, for a model that answers no single example.
  [[nodiscard]] virtual serve::Signature signature(const BuiltIn& model, const std::string& name) const = 0;

  /// Prints CSV. Only for a model that has a signature.
  virtual void predict(const PredictArguments& arguments, const BuiltIn& model,
                       Predictor& predictor) const = 0;
};

const DataKind& text_kind();
const DataKind& image_kind();
const DataKind& table_kind();

/// Throws if a flag was given that this kind has no use for.
const DataKind& kind_to_train(const TrainSettings& settings, const BuiltIn& model);
/// What a trained model reads.
const DataKind& kind_of(const BuiltIn& model);

EvaluationOptions scoring_options(const BuiltIn& model, std::vector<Device> devices, const WaitLimit& wait);

// What the kinds share.

/// In any letter case.
bool has_extension(std::string_view path, std::initializer_list<std::string_view> extensions);

/// None if there is --val-data.
data::Holdout holdout_of(const TrainSettings& settings);
/// Throws if either part is empty. Notes in `model` which examples were held out, if any were.
void accept_split(const TrainingData& data, const TrainSettings& settings, bool held_out, BuiltIn& model);
/// The examples that the model's training held out, if this is its data and `arguments` do not ask for all;
/// or else all. `read` gives the part that trains and the part that validates.
Source held_out_or_all(const EvalArguments& arguments, const BuiltIn& model,
                       const std::function<TrainingData(const data::Holdout&)>& read);

}  // namespace shoal::cli
