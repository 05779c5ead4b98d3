#pragma once

// A built-in model as the commands train, save and load it.

#include <filesystem>
#include <optional>

#include "shoal/models.h"
#include "shoal/trainer.h"

namespace shoal::cli {

struct BuiltIn {
  models::Spec spec;
  /// Set for models of text.
  std::optional<data::Vocabulary> vocabulary{};
  models::Network network{};

  /// All that `load` needs besides the weights.
  [[nodiscard]] Metadata metadata() const;
  /// From a run folder, or from its model.safetensors.
  static BuiltIn load(const std::filesystem::path& path, const Log& log = {});

  /// Throws unless the images, which come from `path`, are of the size that the model takes.
  void check_fits(const data::Images& images, const std::filesystem::path& path) const;
  /// The examples that keep one thread efficient.
  [[nodiscard]] std::int64_t efficient_examples() const;
};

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
