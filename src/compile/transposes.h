#pragma once

#include "graph/graph.h"
#include "runtime/backend.h"

namespace shoal::detail {

/// `graph` with one transpose, or none, in place of each chain of them. Null if it has no chain.
GraphPtr with_merged_transposes(const Graph& graph, const Backend& backend);

/// Turns transpose(a b) into transpose(b) transpose(a), where nothing else reads the product. That saves a
/// copy of the gradient of each weight that is stored [outputs, inputs], as PyTorch's are. Null if there is
/// no such product.
GraphPtr with_transposed_products(const Graph& graph, const Backend& backend);

}  // namespace shoal::detail
