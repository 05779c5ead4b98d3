#pragma once

#include "graph/graph.h"

namespace shoal::detail {

/// `graph` with Shoal's own ops in place of the attention, norms, GELU and SiLU that it spells out in plain
/// ops of f32. Null if it has none. The values change only by rounding.
///
/// It is for a graph that is about to be differentiated. Afterwards the backward pass reads the parts, which
/// then have to be computed and kept.
GraphPtr with_idioms_as_ops(const Graph& graph);

}  // namespace shoal::detail
