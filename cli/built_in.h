#pragma once

// A built-in model as the commands train, save and load it.

#include <filesystem>
#include <optional>

#include "shoal/models.h"
#include "shoal/trainer.h"

namespace shoal::cli {

/// A table's preparation, the names of the classes of images, and which examples training held out.
inline constexpr const char* kTableKey = "table";
inline constexpr const char* kClassesKey = "classes";
inline constexpr const char* kHoldoutKey = "holdout";

struct BuiltIn {
  models::Spec spec;
  /// Set for models of text.
  std::optional<data::Vocabulary> vocabulary{};
  models::Network network{};
  /// What else the kind of data must remember, under the keys above.
  Metadata of_data{};

  /// All that `load` needs besides the weights.
  [[nodiscard]] Metadata metadata() const;
  /// From a run folder, or from its model.safetensors.
  static BuiltIn load(const std::filesystem::path& path, const Log& log = {});

  /// The examples that keep one thread efficient.
  [[nodiscard]] std::int64_t efficient_examples() const;
};

/// Cross-entropy for classes, and squared error for values.
nn::Loss loss_of(const models::Network& network, const data::Examples& batch, nn::Pass& pass);

/// How a training step computes the model.
struct Computation {
  std::string dtype = "f32";
  bool remat = false;
};

using NetworkTrainer = Trainer<models::Network, data::Examples>;

/// The trainer of both `train` and `bench`. The batch and the length come from `recipe`.
NetworkTrainer make_trainer(const BuiltIn& model, const models::Recipe& recipe,
                            const Computation& computation, const data::Source<data::Examples>& source,
                            TrainerOptions options);

}  // namespace shoal::cli
