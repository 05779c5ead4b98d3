#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "shoal/jit.h"
#include "shoal/shard_sum.h"
#include "shoal/trainer.h"
#include "train/batches.h"

namespace shoal::detail {

/// The weights and the optimizer's state, and the compiled step that changes them.
class Learner {
 public:
  /// `options.shards` is positive. The model's arrays are copied, never donated.
  Learner(const FlatModel& model, Objective objective, optim::Optimizer optimizer,
          const TrainerOptions& options);
  // The compiled functions point at this object.
  Learner(const Learner&) = delete;
  Learner& operator=(const Learner&) = delete;

  /// Trains on the batch of `step`, counted from 0, and returns its mean loss. A loss that is not finite, or
  /// an exception from the data, the loss or a wait, leaves everything as it was.
  double train(std::int64_t step);

  [[nodiscard]] const Batches& batches() const { return batches_; }

  /// These share memory that the next step takes over.
  [[nodiscard]] const Arrays& leaves() const { return variables_.model; }
  [[nodiscard]] NamedArrays weights() const;
  [[nodiscard]] NamedArrays optimizer_state() const;
  /// The weights that get gradients.
  [[nodiscard]] NamedArrays parameters() const;

  /// Takes the arrays over. Throws, naming the difference, unless they are built like the present ones.
  void restore(const NamedArrays& weights, const NamedArrays& optimizer_state);

  [[nodiscard]] std::vector<std::string> compile_reasons() const;

 private:
  /// Flat, because every step walks it.
  struct Variables {
    Arrays model, optimizer;
    SHOAL_FIELDS(model, optimizer)
  };

  struct Shard {
    Arrays examples;
    /// u32 [2]: the step, and the place of the first example in its batch.
    Array origin;
    SHOAL_FIELDS(examples, origin)
  };

  /// What a shard adds to its step.
  struct Sums {
    Array loss, count, examples;
    /// In the order of `parameters_`.
    Arrays gradients;
    /// In the order of `state_`, times `examples`.
    Arrays state;
    SHOAL_FIELDS(loss, count, examples, gradients, state)
  };

  using Positions = std::vector<std::size_t>;

  void assign_roles(const std::vector<std::string>& frozen);
  [[nodiscard]] NamedArrays name_parameters(const Arrays& parameters) const;
  [[nodiscard]] Shard load(std::int64_t step, RowRange rows) const;
  [[nodiscard]] nn::Pass pass_for(const Shard& shard) const;
  [[nodiscard]] Sums differentiate(const Arrays& model, const Shard& shard) const;
  [[nodiscard]] Variables apply(Variables variables, const Sums& sums) const;

  Objective objective_;
  optim::Optimizer optimizer_;
  Batches batches_;
  std::vector<std::string> paths_, optimizer_paths_;
  /// The leaves that the optimizer changes, and those that the loss does. The others never change.
  Positions parameters_, state_;
  Variables variables_;
  ShardSum<std::function<Sums(const Arrays&, const Shard&)>> sum_;
  Transformed<std::function<Variables(const Variables&, const Sums&)>, Jit> update_;
};

/// Arrays with the same values, which donating the originals leaves alone.
Arrays copy_of(const Arrays& arrays);

}  // namespace shoal::detail
