#pragma once

#include <cstdint>

#include "shoal/array.h"
#include "shoal/cancellation.h"

namespace shoal::detail {

/// All workers of a mesh call it. It throws DataLoss on all, and names the ranks, if two that hold the same
/// parts of `weights` differ in their bits.
void check_replicas(const Arrays& weights, std::int64_t step, const WaitLimit& wait);

}  // namespace shoal::detail
