#include "compile/transposes.h"

#include <algorithm>
#include <map>
#include <vector>

#include "compile/products.h"
#include "graph/flow.h"
#include "ops/rules.h"
#include "ops/trace.h"

namespace shoal::detail {

GraphPtr with_merged_transposes(const Graph& graph, const Backend& /*backend*/) {
  const std::vector<std::size_t> producers = producers_in(graph);
  const auto follows_another = [&](const Node& node) {
    return node.op == "transpose" && producers[node.inputs[0]] != kNoNode &&
           graph.nodes()[producers[node.inputs[0]]].op == "transpose";
  };
  if (std::ranges::none_of(graph.nodes(), follows_another)) return nullptr;
  // By the value of a transpose: the array that its chain starts from, and the order of the whole chain.
  std::map<ValueId, std::pair<Array, Shape>> chains;
  return rewrite(graph, [&](const Node& node, const Arrays& inputs) {
    if (node.op != "transpose") return apply_op(find_op(node.op), node.attributes, inputs);
    auto& [source, order] = chains[node.outputs[0]] = {inputs[0], node.attributes.integers("order")};
    if (const auto earlier = chains.find(node.inputs[0]); earlier != chains.end()) {
      source = earlier->second.first;
      for (std::int64_t& axis : order) axis = earlier->second.second[axis];
    }
    return Arrays{std::ranges::is_sorted(order) ? source
                                                : call(find_op(node.op), {{"order", order}}, {source})};
  });
}

GraphPtr with_transposed_products(const Graph& graph, const Backend& backend) {
  // The layouts of products for matrix units have been chosen by now.
  if (has_matrix_units(backend)) return nullptr;
  const std::vector<int> readers = count_readers(graph);
  const std::vector<std::size_t> producers = producers_in(graph);
  // By the value of a product: its transpose in the new graph.
  std::map<ValueId, Array> swapped;
  for (const Node& node : graph.nodes()) {
    if (node.op != "transpose") continue;
    const ValueId value = node.inputs[0];
    if (graph.type(value).rank() == 2 && readers[value] == 1 && producers[value] != kNoNode &&
        graph.nodes()[producers[value]].op == "matmul")
      swapped[value] = {};
  }
  if (swapped.empty()) return nullptr;
  return rewrite(graph, [&](const Node& node, const Arrays& inputs) {
    if (node.op == "transpose" && swapped.contains(node.inputs[0])) return Arrays{swapped[node.inputs[0]]};
    if (node.op == "matmul" && swapped.contains(node.outputs[0])) {
      swapped[node.outputs[0]] =
          call(find_op(node.op), node.attributes, {transpose(inputs[1]), transpose(inputs[0])});
    }
    return apply_op(find_op(node.op), node.attributes, inputs);
  });
}

}  // namespace shoal::detail
