#pragma once

// Graphs whose nodes run by their dependencies, on several devices.

#include <cstddef>
#include <string_view>
#include <vector>

#include "graph/graph.h"

namespace shoal::detail {

/// Host ops are not compiled: a session runs them. They are the only ones to take strings and resources.
inline constexpr std::string_view kHostPrefix = "host.";
inline bool is_host_op(const Node& node) { return node.op.starts_with(kHostPrefix); }

// Those that placement has to know. A variable's op has the attribute "bytes".
inline constexpr std::string_view kVariableOp = "host.variable";
inline constexpr std::string_view kInitializeOp = "host.initialize";
inline constexpr std::string_view kReadOp = "host.read";
inline constexpr std::string_view kPlaceholderOp = "host.placeholder";

struct Flow {
  Flow() = default;
  explicit Flow(Graph given) : graph(std::move(given)), after(graph.nodes().size()) {}

  ValueIds add_node(Node node, const Types& types, ValueIds waits_for = {});

  Graph graph;
  /// For each node, earlier values that it waits for without reading them.
  std::vector<ValueIds> after;
};

inline constexpr std::size_t kNoNode = SIZE_MAX;
/// For each value, the index of its node, or `kNoNode` for an input.
std::vector<std::size_t> producers_in(const Graph& graph);

/// For each node, whether it has to run for `wanted` when the values `given` are known.
std::vector<bool> needed_nodes(const Flow& flow, const ValueIds& wanted, const ValueIds& given);

/// 0 for strings, resources and unknown extents.
std::size_t known_bytes(const Type& type);
bool has_unknown_extent(const Type& type);

/// By value: how often nodes and the graph's outputs read it.
std::vector<int> count_readers(const Graph& graph);

}  // namespace shoal::detail
