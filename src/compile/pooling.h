#pragma once

#include "graph/graph.h"
#include "runtime/backend.h"

namespace shoal::detail {

/// Turns max_pool(relu(x + bias)) into one pass over `x` that notes where each positive maximum lay. That is
/// all that the gradient needs, so `x` is not kept. No bit changes, since remat and meshes decide where it
/// applies. Null if there is no such pool, or no kernel for it.
GraphPtr with_early_pooling(const Graph& graph, const Backend& backend);

}  // namespace shoal::detail
