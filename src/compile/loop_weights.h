#pragma once

#include "graph/graph.h"

namespace shoal::detail {

/// On a CPU, a product of few rows spends much of its time packing its right operand. Where all steps of a
/// scan share that operand, as with a recurrent weight, this packs it once before the loop. No bit changes.
/// Null if there is no such product.
GraphPtr with_packed_loop_weights(const Graph& graph);

}  // namespace shoal::detail
