#pragma once

#include "train/compression.h"
#include "train/strategy.h"

namespace shoal::detail {

/// A strategy in which every worker has the whole model. Each may also have state of its own, which a
/// checkpoint holds for all, and which is lost when the workers change.
class ReplicatedStrategy : public Strategy {
 public:
  using Strategy::Strategy;

  [[nodiscard]] bool needs_gathering(bool for_checkpoint) const final;
  void gather(BestWeights& best, bool has_folder) final;
  void save(Checkpoint& checkpoint) const final;
  void restore(const Checkpoint& checkpoint) final;
  void enter_group(bool founding, std::int64_t step) final;

 protected:
  /// Enough to reach the next meeting of workers that have state of their own.
  static constexpr std::chrono::seconds kGrace{5};

  /// This worker's own state as a checkpoint holds it, and back.
  [[nodiscard]] virtual NamedArrays save_own() const { return state_.own; }
  virtual void restore_own(NamedArrays own) { state_.own = std::move(own); }
  /// All workers call it together, after a change to their own state.
  void own_state_changed() { gathered_.reset(); }

  StrategyState state_;

 private:
  /// Every worker's own state, as long as no step has changed it. An empty list stands for their start.
  std::optional<std::vector<NamedArrays>> gathered_ = std::vector<NamedArrays>();
};

}  // namespace shoal::detail
