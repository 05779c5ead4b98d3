#pragma once

#include "graph/graph.h"
#include "runtime/backend.h"

namespace shoal::detail {

/// Prepares matrix products for a back end whose matrix units read 16-bit floats and add a bias on their way
/// out. Rounding becomes an op of its own, which joins the loop that makes the operand and is shared by the
/// forward and the backward pass. Null for other back ends.
GraphPtr for_matrix_units(const Graph& graph, const Backend& backend);

}  // namespace shoal::detail
