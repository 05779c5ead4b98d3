#include <cmath>

#include "ops/rules.h"
#include "run/prefixes.h"
#include "runtime/process_group.h"
#include "shoal/distributed.h"
#include "shoal/math.h"
#include "train/replicated_strategy.h"

namespace shoal::detail {
namespace {

/// Each worker trains on its part of every batch. Every few steps, the mean of how far they have moved is the
/// gradient of an outer step with Nesterov momentum, as in DiLoCo (Douillard and others, 2023).
class LocalStrategy final : public ReplicatedStrategy {
 public:
  using ReplicatedStrategy::ReplicatedStrategy;

  static std::optional<StrategyType> match(const TrainerOptions& options) {
    if (options.strategy != TrainingStrategy::local) return std::nullopt;
    return {{.make = make_strategy<LocalStrategy>,
             .grace = kGrace,
             .network_advice = "more --local-steps, or --compress"}};
  }

  Evaluation train(std::int64_t step) override {
    // The next meeting may be a long way off.
    if (const auto group = current_group()) group->check();
    if (state_.shared.empty()) set_anchor();
    const TrainStep::Sums sums = train_step_.own_sums(step);
    Evaluation figures = train_step_.figures_of(sums);
    if (!std::isfinite(figures.loss)) return figures;
    if (sums.examples.item<double>() > 0) train_step_.apply(sums);
    own_state_changed();
    return figures;
  }

  [[nodiscard]] bool meets_after(std::int64_t steps) const override {
    return steps % local_.steps == 0 || steps == total_steps_;
  }
  [[nodiscard]] bool drifts() const override { return true; }

  void merge() override {
    const Arrays anchor = common_leaves();
    const auto moved = [&](const Mask& which) {
      return tree_map([](const Array& from, const Array& to) { return widen(from) - widen(to); },
                      selected(anchor, which), selected(train_step_.leaves(), which));
    };
    Arrays state_moved = moved(train_step_.assigned());
    if (!state_moved.empty()) state_moved = distributed::all_sum(state_moved, options_.wait);
    const std::map<std::size_t, Array> extremes = extremes_over_workers();
    const Arrays parameters_moved = sum_(moved(train_step_.trained()), state_);
    Arrays leaves = anchor;
    for (std::size_t at = 0, state = 0, parameter = 0; at < leaves.size(); ++at) {
      const auto move = [&](const Array& by) {
        leaves[at] = narrow(widen(anchor[at]) - by, anchor[at].dtype());
      };
      if (train_step_.assigned()[at]) move(state_moved[state++] / process_count());
      if (!train_step_.trained()[at]) continue;
      move(outer_step(parameter, parameters_moved[parameter] / process_count()));
      ++parameter;
    }
    for (const auto& [at, extreme] : extremes) leaves[at] = extreme;
    train_step_.set_leaves(std::move(leaves));
    set_anchor();
    own_state_changed();
  }

  [[nodiscard]] Arrays common_leaves() const override {
    Arrays leaves = train_step_.leaves();
    for (std::size_t at = 0; at < leaves.size() && !state_.shared.empty(); ++at) {
      if (is_kept(at)) leaves[at] = state_.shared.at(anchor_name(at));
    }
    return leaves;
  }

 private:
  static constexpr std::string_view kWeightsPrefix = "weights.", kOptimizerStatePrefix = "optimizer.";

  [[nodiscard]] NamedArrays save_own() const override {
    NamedArrays own = state_.own;
    NamedArrays weights = train_step_.weights();
    for (const std::string& path :
         options_.adapters_only ? train_step_.fixed_paths() : std::vector<std::string>())
      weights.erase(path);
    add_prefixed(own, kWeightsPrefix, weights);
    add_prefixed(own, kOptimizerStatePrefix, train_step_.optimizer_state());
    return own;
  }

  void restore_own(NamedArrays own) override {
    NamedArrays weights = take_prefixed(own, kWeightsPrefix);
    if (options_.adapters_only) weights.merge(train_step_.weights());
    train_step_.restore(weights, take_prefixed(own, kOptimizerStatePrefix));
    state_.own = std::move(own);
  }

  /// By leaf, for the state that is a maximum or a minimum over the rows.
  [[nodiscard]] std::map<std::size_t, Array> extremes_over_workers() const {
    std::map<std::size_t, Array> extremes;
    for (std::size_t at = 0; at < train_step_.leaves().size(); ++at) {
      if (!train_step_.assigned()[at] || !RowJoin{train_step_.join_of(at)}.is_extreme()) continue;
      const Array all = distributed::all_gather(train_step_.leaves()[at], options_.wait);
      extremes[at] = train_step_.join_of(at) == RowJoin::Kind::maximum ? max(all, 0) : min(all, 0);
    }
    return extremes;
  }

  /// The anchor is the weights at the last meeting.
  static std::string anchor_name(std::size_t position) { return fmt::format("anchor.{}", position); }

  void set_anchor() {
    const Arrays leaves = copy_of(train_step_.leaves());
    for (std::size_t at = 0; at < leaves.size(); ++at) {
      if (is_kept(at)) state_.shared[anchor_name(at)] = leaves[at];
    }
  }

  /// The anchor and each worker's weights go into checkpoints, which leave out the base of adapters.
  [[nodiscard]] bool is_kept(std::size_t position) const {
    return !options_.adapters_only || train_step_.trained()[position];
  }

  Array outer_step(std::size_t parameter, const Array& gradient) {
    if (local_.outer_momentum == 0) return local_.outer_learning_rate * gradient;
    Array& momentum = state_.shared[fmt::format("momentum.{}", parameter)];
    momentum = momentum.defined() ? local_.outer_momentum * momentum + gradient : gradient;
    return local_.outer_learning_rate * (gradient + local_.outer_momentum * momentum);
  }

  const LocalOptions& local_ = options_.local;
  CompressedSum sum_ = compressed_sum(options_.compress, options_.wait);
};

[[maybe_unused]] const bool kHasLocalStrategy = register_strategy(LocalStrategy::match);

}  // namespace
}  // namespace shoal::detail
