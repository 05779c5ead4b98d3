#pragma once

#include "graph/graph.h"
#include "runtime/backend.h"

namespace shoal::detail {

/// Chooses the kernels for products with a matrix of weights. A matrix that is stored in 16 bits is widened
/// by each product that reads it, so that no f32 copy of a model stays alive from the forward to the backward
/// pass. A product that `batch_invariant` has marked is computed row by row. Null if nothing changes.
GraphPtr with_weight_products(const Graph& graph, const Backend& backend);

}  // namespace shoal::detail
