#pragma once

#include "graph/graph.h"
#include "runtime/backend.h"

namespace shoal::detail {

/// Makes one op of `input + product`, where the first term is an input of the graph, the sum is an output,
/// and the back end has a kernel that gives it the same bits. A shard's gradient then joins those of earlier
/// shards while the product's arithmetic hides the wait for memory. Null if nothing changes.
GraphPtr with_accumulating_products(const Graph& graph, const Backend& backend);

}  // namespace shoal::detail
