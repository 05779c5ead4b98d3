#pragma once

#include "graph/graph.h"
#include "runtime/backend.h"

namespace shoal::detail {

/// Lets convolutions read weights that are stored [outputs, inputs, height, width], as PyTorch's are, and
/// write their gradients so, where the back end has a kernel for that. Each saves a transposed copy in every
/// step. Null if the graph has no such weights.
GraphPtr with_oihw_convolutions(const Graph& graph, const Backend& backend);

}  // namespace shoal::detail
