#pragma once

// What the workers of a job settle before they train together.

#include <cstdint>

#include "shoal/trainer.h"

namespace shoal::detail {

/// What all must have in common, by name.
Metadata terms_of(const TrainerOptions& options, const FlatModel& model, const data::Source<Arrays>& source,
                  const optim::Optimizer& optimizer);

/// The job's shards. `wanted` is 0 where this worker has no wish, and `binding` says that it is training
/// already.
int agree_on_shards(int wanted, bool binding, const TrainerOptions& options, std::int64_t examples);

}  // namespace shoal::detail
