#pragma once

#include <cstdint>

#include "graph/graph.h"

namespace shoal::detail {

/// Throws InvalidArgument unless a graph from elsewhere is safe to compile and run. Only a nested one is held
/// to `max_bytes`: the rest may be spread over many tasks, each of which checks its part. Its values are
/// defined before they are read, and its nested graphs have passed.
void check_graph(const Graph& graph, bool nested, std::int64_t max_bytes);

}  // namespace shoal::detail
