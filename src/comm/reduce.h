#pragma once

#include <cstddef>
#include <cstdint>

#include "base/function_ref.h"
#include "runtime/communicator.h"

namespace shoal::detail {

/// Reduces `count` elements from each of `members` sources into `result`, in the pairwise order.
/// `kind` chooses max or min; anything else sums.
void reduce_pairwise(Collective::Kind kind, DType dtype, int members,
                     FunctionRef<const std::byte*(int)> source, std::int64_t count, std::byte* result);

}  // namespace shoal::detail
