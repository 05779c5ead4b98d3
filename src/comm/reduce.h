#pragma once

#include <cstddef>
#include <cstdint>

#include "base/function_ref.h"
#include "runtime/communicator.h"

namespace shoal::detail {

/// The sources of a reduction, which are consecutive subtrees that make one subtree.
struct ReductionSources {
  int count;
  FunctionRef<const std::byte*(int)> data;
  /// The first term of each. That of number `count` is the end of the last.
  FunctionRef<std::int64_t(int)> start;
};

/// Reduces `count` elements of each source into `result`, in the pairwise order. `kind` chooses max or min;
/// anything else sums. Every sum is rounded to `dtype`, as `+` on arrays does. `result` may be a source.
void reduce_pairwise(Collective::Kind kind, DType dtype, const ReductionSources& sources, std::int64_t count,
                     std::byte* result);

/// The same for sources of one term each.
void reduce_pairwise(Collective::Kind kind, DType dtype, int members,
                     FunctionRef<const std::byte*(int)> source, std::int64_t count, std::byte* result);

}  // namespace shoal::detail
