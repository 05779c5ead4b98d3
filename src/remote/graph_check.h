#pragma once

#include <cstdint>

#include "graph/graph.h"

namespace shoal::detail {

/// Throws InvalidArgument unless a graph from elsewhere is safe to compile and run, and its values take no
/// more than `max_bytes` at a time. Its values are defined before they are read, and its nested graphs have
/// passed.
void check_graph(const Graph& graph, bool nested, std::int64_t max_bytes);

}  // namespace shoal::detail
