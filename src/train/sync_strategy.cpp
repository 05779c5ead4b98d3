#include <cmath>

#include "shoal/distributed.h"
#include "train/replicated_strategy.h"

namespace shoal::detail {
namespace {

/// All workers take one step together, on the sum of all shards.
class SyncStrategy final : public ReplicatedStrategy {
 public:
  using ReplicatedStrategy::ReplicatedStrategy;

  static std::optional<StrategyType> match(const TrainerOptions& options) {
    if (options.strategy != TrainingStrategy::sync || options.mesh.splits_state()) return std::nullopt;
    const bool has_own_state = options.compress.has_error_feedback();
    return {{.make = make_strategy<SyncStrategy>,
             .grace = has_own_state ? kGrace : std::chrono::seconds(0),
             .network_advice = options.compress.kind() == GradientCompression::Kind::none
                                   ? "--compress bf16 or powersgd:4, a larger --batch, or --strategy local"
                                   : "a larger --batch, or --strategy local",
             .can_balance = !has_own_state}};
  }

  Evaluation train(std::int64_t step) override {
    if (!options_.compress.has_error_feedback() && train_step_.runs_at_once())
      return train_step_.train_at_once(step);
    return train_with_vote(step, [] { return true; }).value();
  }

  /// With error feedback, a worker that has to leave needs the others for its checkpoint, and cannot wait a
  /// step to say so.
  [[nodiscard]] bool carries_vote() const override { return !options_.compress.has_error_feedback(); }

  std::optional<Evaluation> train_with_vote(std::int64_t step, FunctionRef<bool()> may_update) override {
    // With error feedback, each worker compresses its own sum. Otherwise the shards are added in the fixed
    // order.
    const bool has_feedback = options_.compress.has_error_feedback();
    TrainStep::Sums sums = has_feedback ? train_step_.own_sums(step) : train_step_.sums(step);
    Arrays own_gradients;
    if (has_feedback) {
      own_gradients.swap(sums.gradients);
      sums = distributed::all_sum(sums, options_.wait);
    }
    if (!may_update()) return std::nullopt;
    Evaluation figures = train_step_.figures_of(sums);
    if (!std::isfinite(figures.loss)) return figures;
    if (has_feedback) {
      sums.gradients = sum_(own_gradients, state_);
      own_state_changed();
    }
    train_step_.apply(sums);
    return figures;
  }

 private:
  CompressedSum sum_ = compressed_sum(options_.compress, options_.wait);
};

[[maybe_unused]] const bool kHasSyncStrategy = register_strategy(SyncStrategy::match);

}  // namespace
}  // namespace shoal::detail
