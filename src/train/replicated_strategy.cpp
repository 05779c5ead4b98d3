#include "train/replicated_strategy.h"

#include <fmt/core.h>

#include "shoal/distributed.h"

namespace shoal::detail {

bool ReplicatedStrategy::needs_gathering(bool for_checkpoint) const {
  return for_checkpoint && !gathered_ && process_count() > 1;
}

void ReplicatedStrategy::gather(BestWeights& /*best*/, bool /*has_folder*/) {
  const NamedArrays all = distributed::all_gather(save_own(), options_.wait);
  gathered_.emplace();
  for (int index = 0; index < process_count(); ++index)
    gathered_->push_back(tree_map([&](const Array& rows) { return rows[index]; }, all));
}

void ReplicatedStrategy::save(Checkpoint& checkpoint) const {
  checkpoint.strategy = state_.shared;
  if (gathered_ || process_count() == 1)
    checkpoint.workers = gathered_ ? *gathered_ : std::vector{save_own()};
}

void ReplicatedStrategy::restore(const Checkpoint& checkpoint) {
  state_ = {checkpoint.strategy, {}};
  gathered_ = checkpoint.workers;
}

void ReplicatedStrategy::enter_group(bool founding, std::int64_t step) {
  state_.own.clear();
  if (founding && std::ssize(*gathered_) == process_count()) {
    // The list stays for the first checkpoint, and steps take over the memory of what they are given.
    const NamedArrays& own = (*gathered_)[process_index()];
    return restore_own(tree_unflatten(own, copy_of(tree_leaves(own))));
  }
  // In a later group `gathered_` cannot tell, since this worker may just have taken another's state.
  const bool has_own_state = drifts() || options_.compress.has_error_feedback();
  if ((founding ? !gathered_->empty() : has_own_state && step > 0) && process_index() == 0) {
    options_.log(fmt::format(
        "warning: the workers have changed, so their {} lost. The result will differ in its bits.",
        drifts() ? "local progress is" : "residuals of compression are"));
  }
  gathered_.emplace();
}

}  // namespace shoal::detail
