#pragma once

#include "graph/graph.h"
#include "runtime/backend.h"

namespace shoal::detail {

/// A product of few rows spends much of its time packing its right operand. Where all steps of a scan share
/// that operand, as with a recurrent weight, this packs it once before the loop. The product keeps its order
/// of sums. Null if there is no long scan, or the back end packs nothing.
GraphPtr with_packed_loop_weights(const Graph& graph, const Backend& backend);

}  // namespace shoal::detail
