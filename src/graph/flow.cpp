#include "graph/flow.h"

#include <algorithm>

namespace shoal::detail {

ValueIds Flow::add_node(Node node, const Types& types, ValueIds waits_for) {
  after.push_back(std::move(waits_for));
  return graph.add_node(std::move(node), types);
}

std::vector<std::size_t> producers_in(const Graph& graph) {
  std::vector<std::size_t> producers(graph.value_count(), kNoNode);
  for (std::size_t index = 0; index < graph.nodes().size(); ++index) {
    for (const ValueId value : graph.nodes()[index].outputs) producers[value] = index;
  }
  return producers;
}

std::vector<bool> needed_nodes(const Flow& flow, const ValueIds& wanted, const ValueIds& given) {
  std::vector<bool> is_given(flow.graph.value_count());
  std::vector<bool> is_wanted(flow.graph.value_count());
  const auto want = [&](const ValueIds& values) {
    for (const ValueId value : values) is_wanted[value] = !is_given[value];
  };
  for (const ValueId value : given) is_given[value] = true;
  want(wanted);
  std::vector<bool> needed(flow.after.size());
  for (std::size_t index = needed.size(); index-- > 0;) {
    const Node& node = flow.graph.nodes()[index];
    needed[index] =
        std::ranges::any_of(node.outputs, [&](ValueId value) -> bool { return is_wanted[value]; });
    if (!needed[index]) continue;
    want(node.inputs);
    want(flow.after[index]);
  }
  return needed;
}

bool has_unknown_extent(const Type& type) { return std::ranges::count(type.shape, kUnknownExtent) > 0; }

std::size_t known_bytes(const Type& type) {
  return type.kind == Type::Kind::numeric && !has_unknown_extent(type) ? type.bytes() : 0;
}

std::vector<int> count_readers(const Graph& graph) {
  std::vector<int> readers(graph.value_count());
  for (const ValueId value : graph.outputs()) ++readers[value];
  for (const Node& node : graph.nodes()) {
    for (const ValueId value : node.inputs) ++readers[value];
  }
  return readers;
}

}  // namespace shoal::detail
