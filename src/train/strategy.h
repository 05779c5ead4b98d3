#pragma once

#include <chrono>
#include <cstdint>
#include <memory>

#include "run/checkpoint.h"
#include "step/train_step.h"

namespace shoal::detail {

/// How the workers of a job combine their work on a TrainStep, and where the state lies meanwhile. Every
/// worker has one, and all make the same calls.
class Strategy {
 public:
  /// It refers to its first two arguments.
  Strategy(TrainStep& train_step, const TrainerOptions& options, std::int64_t total_steps)
      : train_step_(train_step), options_(options), total_steps_(total_steps) {}
  Strategy(const Strategy&) = delete;
  Strategy& operator=(const Strategy&) = delete;
  virtual ~Strategy() = default;

  /// Trains on the batch of `step`, counted from 0, and returns its loss and metrics. A loss that is not
  /// finite, or an exception from the data, the loss or a wait, leaves everything as it was.
  virtual Evaluation train(std::int64_t step) = 0;
  /// Whether a step begins with a meeting of all workers and changes nothing before its update, so that the
  /// vote can travel with that meeting.
  [[nodiscard]] virtual bool carries_vote() const { return false; }
  /// For such a strategy: `train`, which asks before the update, and gives nothing if the answer is no.
  virtual std::optional<Evaluation> train_with_vote(std::int64_t step, FunctionRef<bool()> may_update) {
    return may_update() ? std::optional(train(step)) : std::nullopt;
  }
  /// Whether the workers' weights are equal after that many steps, once `merge` is done if it is needed.
  [[nodiscard]] virtual bool meets_after(std::int64_t /*steps*/) const { return true; }
  /// Whether the workers' weights differ between meetings, so that a meeting takes a `merge`.
  [[nodiscard]] virtual bool drifts() const { return false; }
  /// Makes the weights equal again. It changes nothing if it throws.
  virtual void merge() {}
  /// How many of that many steps the TrainStep holds. The others are on servers until the next `merge`.
  [[nodiscard]] virtual std::int64_t steps_held(std::int64_t steps) const { return steps; }
  /// The weights at the last meeting.
  [[nodiscard]] virtual Arrays common_leaves() const { return train_step_.leaves(); }

  /// Whether a checkpoint, or without one a read of the weights, needs what only other workers have.
  [[nodiscard]] virtual bool needs_gathering(bool for_checkpoint) const = 0;
  /// Fetches that, and the rest of `best`. `has_folder` says that this worker is to write the checkpoint.
  virtual void gather(BestWeights& best, bool has_folder) = 0;
  /// Whether each worker has only its parts of the state, so that all take part in writing a checkpoint.
  /// `gather` then fetches the weights alone.
  [[nodiscard]] virtual bool is_in_parts() const { return false; }
  /// Whether this worker can read all weights now.
  [[nodiscard]] virtual bool is_readable() const { return true; }
  /// Adds what it keeps outside the TrainStep.
  virtual void save(Checkpoint& /*checkpoint*/) const {}
  /// Takes that back, once the TrainStep has been restored.
  virtual void restore(const Checkpoint& checkpoint) = 0;
  /// In a new group, for a split state: gives all workers their parts of the furthest state that one has
  /// whole, with that state's `step` and `best`.
  virtual void deal_out(std::int64_t& /*step*/, BestWeights& /*best*/) {}
  /// In a new group, once all workers have the same state: takes up what is this worker's own.
  virtual void enter_group(bool /*founding*/, std::int64_t /*step*/) {}

  [[nodiscard]] virtual Evaluation evaluate(const Arrays& leaves, const Objective& objective,
                                            const EvaluationOptions& options) const {
    return detail::evaluate(leaves, objective, options);
  }
  virtual void summarize(TrainingSummary& /*summary*/) const {}
  [[nodiscard]] virtual std::vector<std::string> compile_reasons() const {
    return train_step_.compile_reasons();
  }

 protected:
  TrainStep& train_step_;
  const TrainerOptions& options_;
  const std::int64_t total_steps_;
};

/// What has to be known of a strategy before the workers meet, and so before it can be made.
struct StrategyType {
  std::unique_ptr<Strategy> (*make)(TrainStep& train_step, const TrainerOptions& options,
                                    std::int64_t total_steps);
  /// Whether each worker holds only a part of the state. The job then needs all its workers.
  bool splits_state = false;
  bool uses_servers = false;
  /// How long a cancelled worker goes on, to reach a checkpoint that needs the others.
  std::chrono::seconds grace{0};
  /// What to try if the network is the limit. With null, the log names no bottleneck.
  const char* network_advice = nullptr;
  /// Whether shards can move away from a slow worker.
  bool can_balance = false;
};

/// For `StrategyType::make`.
template <class Derived>
std::unique_ptr<Strategy> make_strategy(TrainStep& train_step, const TrainerOptions& options,
                                        std::int64_t total_steps) {
  return std::make_unique<Derived>(train_step, options, total_steps);
}

/// Each strategy's file registers a function that gives its type, or nothing if the options ask for another.
/// So a strategy may lie in a layer above this one. The function throws for options that do not suit it.
using StrategyMatcher = std::optional<StrategyType> (*)(const TrainerOptions& options);
inline std::vector<StrategyMatcher>& registered_strategies() {
  static std::vector<StrategyMatcher> matchers;
  return matchers;
}
inline bool register_strategy(StrategyMatcher match) {
  return registered_strategies().emplace_back(match) != nullptr;
}

}  // namespace shoal::detail
