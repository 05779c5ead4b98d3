#pragma once

// A model as the tasks train, save and load it, with what turns users' data into its inputs.

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "shoal/data.h"
#include "shoal/ensemble.h"
#include "shoal/models.h"
#include "shoal/run.h"
#include "shoal/tables.h"

namespace shoal::tasks {

struct SavedModel {
  /// From a run folder, its model.safetensors, or a folder of Hugging Face's. The weights are deferred f32. A
  /// sweep gives its best trial, and a folder of numbered versions the newest.
  static SavedModel load(const std::filesystem::path& path, const Log& log = {});

  models::Spec spec{};
  /// Set for a model of text.
  std::optional<data::Vocabulary> vocabulary{};
  models::Network network{};
  /// What else the model has to remember of its data, as it is stored with the weights.
  Metadata data_notes{};
  /// The tokens of a usual training sequence, if they are fewer than the context.
  std::int64_t window = 0;
  /// Set, in place of all the above, for a model that `save_model` wrote.
  std::optional<serve::Member> traced{};
  /// For a model with adapters: the folder that has its other weights, and their checksum.
  std::filesystem::path base{};
  std::string base_checksum{};

  /// Set for a model of tables.
  [[nodiscard]] std::optional<data::Preparation> preparation() const;
  /// A classifier's classes, in the order of its outputs.
  [[nodiscard]] std::vector<std::string> labels() const;
  /// All that `load` needs besides the weights.
  [[nodiscard]] Metadata metadata() const;

  /// Gives it first weights, which are deferred.
  void initialize(std::uint64_t seed);
  [[nodiscard]] std::int64_t sequence_length() const { return window > 0 ? window : spec.context; }
  /// For a model of text: "token" or "character".
  [[nodiscard]] std::string token_noun() const {
    return vocabulary.value().characters().empty() ? "token" : "character";
  }
  /// The examples that keep one thread efficient.
  [[nodiscard]] std::int64_t efficient_examples() const;
};

}  // namespace shoal::tasks
