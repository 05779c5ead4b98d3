#pragma once

// GPT-2 in the folders of Hugging Face's `transformers`.

#include <filesystem>

#include "shoal/data.h"
#include "shoal/models.h"

namespace shoal::models {

struct LanguageModel {
  Spec spec;
  Network network;
  data::Vocabulary vocabulary;
};

/// Reads config.json, model.safetensors and the tokenizer. The weights are deferred, and become f32. Throws,
/// naming it, for a tensor that is missing, misshapen or unknown, and for a setting that Gpt does not have.
LanguageModel load_gpt2(const std::filesystem::path& folder);

/// Writes a gpt as such a folder. Throws rather than replace a model that is there.
void save_gpt2(const std::filesystem::path& folder, const LanguageModel& model);

}  // namespace shoal::models
