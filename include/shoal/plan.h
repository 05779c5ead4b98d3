#pragma once

// What a training step would take on some machines, from its compiled programs. None of them is run.

#include <cstdint>
#include <utility>
#include <vector>

#include "shoal/trainer.h"

namespace shoal {

/// Of one device and one host, per second.
struct Rates {
  /// In matrix products.
  double flops = 0;
  /// Read and written by elementwise ops.
  double memory_bytes = 0;
  /// In each direction.
  double network_bytes = 1.25e9;

  /// Those of this machine's first device, in a fraction of a second. The network is not measured.
  static Rates measure();
};

struct PlanOptions {
  /// Over all hosts, which have equally many and one process each.
  int devices = 1;
  int hosts = 1;
  /// In bytes; 0 for no limit.
  std::int64_t device_memory = 0;
  /// What is 0 is measured.
  Rates rates{};
};

/// One way to train.
struct LayoutPlan {
  Mesh mesh{};
  int shards = 0;
  bool remat = false;
  /// If not, the rest is for the choices that need the least memory.
  bool fits = true;

  /// At the peak of the fullest device. Messages and scratch memory count as activations.
  std::int64_t parameter_bytes = 0, gradient_bytes = 0, optimizer_bytes = 0, activation_bytes = 0;
  /// That fits with these shards; 0 without a limit.
  std::int64_t largest_batch = 0;

  /// What the busiest device sends to others.
  std::int64_t bytes_per_step = 0;
  double step_seconds = 0;
  /// The speed as a share of that of one device times their number.
  double scaling = 0;
  /// With how many devices the gradients of this batch take as long to travel as to compute, if replicas are
  /// added host by host: by all-reduce, and through one parameter server. Meshes have no servers, and 0
  /// there.
  std::int64_t all_reduce_saturation = 0, server_saturation = 0;

  [[nodiscard]] std::int64_t total_bytes() const {
    return parameter_bytes + gradient_bytes + optimizer_bytes + activation_bytes;
  }
};

struct Plan {
  /// Those that fit come first, the fastest in front. The others follow by their memory.
  std::vector<LayoutPlan> layouts;
  Rates rates;
};

namespace detail {
Plan plan(const FlatModel& model, const Objective& objective, const optim::Optimizer& optimizer,
          TrainerOptions training, PlanOptions options);
}

/// Takes what a Trainer takes. Only shapes count, so the model and the examples may be deferred.
///
/// It covers every valid mesh, unless `training.mesh.data` is set, and adds ZeRO where memory is short.
/// Shards and remat are as the Trainer would choose them.
template <class Model, class Loss, class Batch>
Plan plan(const Model& model, Loss loss, const optim::Optimizer& optimizer, const data::Source<Batch>& source,
          TrainerOptions training, const PlanOptions& options) {
  return detail::plan(detail::flatten_model(model), detail::make_objective(model, std::move(loss), source),
                      optimizer, std::move(training), options);
}

}  // namespace shoal
