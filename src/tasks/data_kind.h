#pragma once

// What the tasks need from each kind of data: text, images, tables, and a saved model's arrays.

#include <string>
#include <string_view>
#include <vector>

#include "tasks/run_settings.h"

namespace shoal::tasks {

using Source = data::Source<data::Examples>;

// The keys of `SavedModel::data_notes`.

/// A table's preparation, the names of the classes of images, and which examples training held out.
inline constexpr const char* kTableKey = "table";
inline constexpr const char* kClassesKey = "classes";
inline constexpr const char* kHoldoutKey = "holdout";
/// Which of the examples that would validate are not scored, since the starting weights trained on them.
inline constexpr const char* kUnscoredKey = "unscored";
/// Set if arrays were floats, and not bytes.
inline constexpr const char* kInputTypeKey = "input_type";
/// Of a model that validated on the prompts of another file.
inline constexpr const char* kAllPromptsKey = "trained_on_all_prompts";
/// The fingerprint of the part of a text or of its prompts that training held out.
inline constexpr const char* kTextKey = "text";
/// Set if images had more than 8 bits and fewer than 16; see `data::ImageDecoding`.
inline constexpr const char* kWhiteLevelKey = "white_level";
/// Set if pictures are not simply stretched; see `data::ImageFit`.
inline constexpr const char* kImageFitKey = "image_fit";

struct TrainingData {
  Source training, validation;
  /// Whole sentences, on one line or more.
  std::string description;
  /// See `data::Fold`.
  std::int64_t overlap = 0;
  /// Of both parts, before a fold or the starting weights chose among them.
  std::string fingerprint{};
  /// How many examples were taken out of `validation`, since the starting weights trained on them.
  std::int64_t unscored = 0;
};

class Predictor;

class DataKind {
 public:
  virtual ~DataKind() = default;

  /// Sets the sizes of `model` that follow from the data, unless it has them from --init. It writes nothing,
  /// and logs only its progress, so every worker calls it.
  virtual TrainingData read_training(const RunSettings& settings, SavedModel& model) const = 0;

  /// The data to score, as a trained `model` reads it. `holdout` divides it, unless it has parts of its own.
  [[nodiscard]] virtual TrainingData read_parts(const EvaluateOptions& options, const SavedModel& model,
                                                const data::Holdout& holdout, const Log& log) const = 0;

  /// Throws, with `name`, for a model that answers no single example.
  [[nodiscard]] virtual serve::Signature signature(const SavedModel& model,
                                                   const std::string& name) const = 0;

  /// Passes its rows to `observer.on_predictions`. Only for a model that has a signature.
  virtual void predict(const PredictOptions& options, const SavedModel& model, Predictor& predictor,
                       const Observer& observer) const = 0;
};

const DataKind& text_kind();
const DataKind& image_kind();
const DataKind& table_kind();
const DataKind& traced_kind();

/// Throws if a flag was given that this kind has no use for.
const DataKind& kind_to_train(const RunSettings& settings, const SavedModel& model);
/// What a trained model reads.
const DataKind& kind_of(const SavedModel& model);

/// Whether the model answers with a class or a token, and not with a value.
bool classifies(const SavedModel& model);

/// Cross-entropy for classes, and squared error for values.
nn::Loss loss_of(models::Network& network, const data::Examples& batch, nn::Pass& pass);

EvaluationOptions scoring_options(const SavedModel& model, std::vector<Device> devices,
                                  const WaitLimit& wait);

/// A classifier from a folder of Hugging Face's.
SavedModel saved_model_of(models::ImageClassifier classifier);

// What the kinds share.

/// The columns of a classifier's predictions, and one row's cells for them.
std::vector<std::string> class_columns(const std::vector<std::string>& labels);
void add_class_cells(std::vector<Setting>& cells, const std::vector<std::string>& labels,
                     std::span<const float> probabilities);

/// The sentences of `notes`, each between `before` and `after`.
std::string lines_of(const std::vector<std::string>& notes, std::string_view before, std::string_view after);

/// The files that `paths` name, where a folder gives its .npy and .npz files. Throws if there are none.
std::vector<std::filesystem::path> numpy_files(const Paths& paths);

/// In any letter case.
bool has_extension(std::string_view path, std::initializer_list<std::string_view> extensions);

}  // namespace shoal::tasks
