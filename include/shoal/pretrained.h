#pragma once

// Trained models with what turns users' data into their inputs, also in the folders of Hugging Face's
// libraries.

#include <filesystem>
#include <string>
#include <vector>

#include "shoal/data.h"
#include "shoal/images.h"
#include "shoal/models.h"

namespace shoal::models {

struct LanguageModel {
  /// Its `outputs` may be more than the tokens, since many models pad their embedding.
  Spec spec;
  Network network;
  data::Vocabulary vocabulary;
};

struct ImageClassifier {
  Spec spec;
  Network network;
  /// How a picture is brought to the size of `spec.input`.
  data::ImageFit fit;
  /// Empty if the folder names none.
  std::vector<std::string> labels;
};

struct PretrainedOptions {
  /// Leaves matrices in 16 bits if they are stored so. That halves the memory and changes no result, but they
  /// would train badly, so set it only if they stay frozen. Default: false, which makes them f32.
  bool keeps_16_bits = false;
};

// These two read config.json and the weights of any family that has a format there. The weights are deferred.
// They throw, naming it, for a tensor that is missing, misshapen or unknown, and for a setting that would
// change the result and that the family lacks.

LanguageModel load_pretrained(const std::filesystem::path& folder, const PretrainedOptions& options = {});
/// From a folder of `transformers` or of `timm`.
ImageClassifier load_pretrained_classifier(const std::filesystem::path& folder);
/// Which of the two reads `folder`.
bool holds_language_model(const std::filesystem::path& folder);

/// Writes a folder for `transformers`, with any adapters merged into the weights. Throws rather than replace
/// a model that is there.
void save_pretrained(const std::filesystem::path& folder, const LanguageModel& model);
/// Writes the adapters alone, and the tokenizer, for PEFT. `base` is the name or the folder of the other
/// weights.
void save_adapter(const std::filesystem::path& folder, const LanguageModel& model, const std::string& base);

/// `load_pretrained` and `save_pretrained`, for a program that needs a gpt. They throw for any other family.
LanguageModel load_gpt2(const std::filesystem::path& folder);
void save_gpt2(const std::filesystem::path& folder, const LanguageModel& model);

}  // namespace shoal::models
