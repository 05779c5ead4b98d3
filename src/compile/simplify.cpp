#include "compile/simplify.h"

#include <algorithm>
#include <ranges>
#include <unordered_map>
#include <utility>

#include "compile/accumulation.h"
#include "compile/convolutions.h"
#include "compile/loop_weights.h"
#include "compile/losses.h"
#include "compile/pooling.h"
#include "compile/products.h"
#include "compile/transposes.h"
#include "compile/weights.h"
#include "ops/eager.h"
#include "ops/trace.h"

namespace shoal::detail {
namespace {

enum class Replace : std::uint8_t { all, nested_graphs };

/// Applies `node`, or what stands for it if the back end cannot run it.
Arrays apply_runnable(const Backend& backend, Replace which, const Node& node, const Arrays& inputs) {
  const Op& op = find_op(node.op);
  const Types types = types_of(inputs);
  if ((which == Replace::nested_graphs && nested_graphs(node.attributes).empty()) ||
      can_run(backend, op, node.attributes, types))
    return apply_op(op, node.attributes, inputs);
  const Closure parts = trace(
      types, [&](const Arrays& operands) { return substitute(backend, op, node.attributes, operands); });
  return replay(*parts.graph, inputs, [&](const Node& part, const Arrays& operands) {
    return apply_runnable(backend, which, part, operands);
  });
}

GraphPtr made_runnable(const Graph& graph, const Backend& backend, Replace which) {
  return rewrite(graph, [&](const Node& node, const Arrays& inputs) {
    return apply_runnable(backend, which, node, inputs);
  });
}

/// The nodes that an output or an effect depends on.
std::vector<const Node*> needed_nodes(const Graph& graph) {
  Mask needed(graph.value_count());
  for (const ValueId value : graph.outputs()) needed[value] = true;
  std::vector<const Node*> nodes;
  for (const Node& node : graph.nodes() | std::views::reverse) {
    if (std::ranges::none_of(node.outputs, [&](ValueId value) -> bool { return needed[value]; }) &&
        !has_effects(node))
      continue;
    for (const ValueId value : node.inputs) needed[value] = true;
    nodes.push_back(&node);
  }
  std::ranges::reverse(nodes);
  return nodes;
}

struct ComputationHash {
  std::size_t operator()(const Node& node) const {
    std::size_t hash = combine_hash(std::hash<std::string>{}(node.op), node.attributes.hash());
    for (const ValueId value : node.inputs) hash = combine_hash(hash, value);
    return hash;
  }
};

struct SameComputation {
  bool operator()(const Node& a, const Node& b) const {
    return a.op == b.op && a.inputs == b.inputs && a.attributes == b.attributes;
  }
};

Graph without_waste(const Graph& graph) {
  Graph result;
  ValueIds renamed(graph.value_count());
  const auto rename = [&](ValueIds values) {
    for (ValueId& value : values) value = renamed[value];
    return values;
  };
  for (const ValueId input : graph.inputs()) renamed[input] = result.add_input(graph.type(input));

  std::unordered_map<Node, ValueIds, ComputationHash, SameComputation> computed;
  for (const Node* original : needed_nodes(graph)) {
    Node node = *original;
    node.inputs = rename(node.inputs);
    const auto [entry, is_new] = computed.try_emplace(node);
    if (is_new || has_effects(node))
      entry->second = result.add_node(std::move(node), graph.types(original->outputs));
    for (std::size_t i = 0; i < original->outputs.size(); ++i)
      renamed[original->outputs[i]] = entry->second[i];
  }
  result.set_outputs(rename(graph.outputs()));
  return result;
}

}  // namespace

Graph simplify(const Graph& graph, const Backend& backend) {
  GraphPtr prepared;
  if (has_matrix_units(backend)) {
    // The bodies of remat and of custom rules hold products too.
    prepared = made_runnable(graph, backend, Replace::nested_graphs);
    if (const GraphPtr fused = with_fused_losses(*prepared, backend)) prepared = fused;
    prepared = for_matrix_units(*prepared, backend);
  }
  Graph runnable = without_waste(*made_runnable(prepared ? *prepared : graph, backend, Replace::all));
  for (const auto improve : {with_fused_losses, with_weight_products, with_early_pooling,
                             with_merged_transposes, with_transposed_products, with_oihw_convolutions,
                             with_packed_loop_weights, with_accumulating_products}) {
    if (const GraphPtr improved = improve(runnable, backend)) runnable = without_waste(*improved);
  }
  return runnable;
}

}  // namespace shoal::detail
