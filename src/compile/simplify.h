#pragma once

#include "graph/graph.h"
#include "runtime/backend.h"

namespace shoal::detail {

/// The same function in ops that `backend` can run, with nothing computed twice or in vain.
Graph simplify(const Graph& graph, const Backend& backend);

}  // namespace shoal::detail
