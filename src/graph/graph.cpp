#include "graph/graph.h"

#include <algorithm>

#include "base/fail.h"

namespace shoal::detail {

ValueId Graph::add_input(Type type) {
  inputs_.push_back(types_.size());
  types_.push_back(std::move(type));
  return inputs_.back();
}

ValueIds Graph::add_node(Node node, const Types& types) {
  node.outputs.clear();
  for (const Type& type : types) {
    node.outputs.push_back(types_.size());
    types_.push_back(type);
  }
  return nodes_.emplace_back(std::move(node)).outputs;
}

Types Graph::types(const ValueIds& values) const {
  Types types;
  types.reserve(values.size());
  for (const ValueId value : values) types.push_back(types_[value]);
  return types;
}

std::vector<GraphPtr> nested_graphs(const Attributes& attributes) {
  std::vector<GraphPtr> graphs;
  for (const auto& [name, value] : attributes) {
    if (const auto* graph = std::get_if<GraphPtr>(&value)) graphs.push_back(*graph);
  }
  return graphs;
}

void verify(const Graph& graph, const TypeRule& rule) {
  std::vector<bool> defined(graph.value_count());
  const auto check_defined = [&](const ValueIds& values, std::string_view reader) {
    for (const ValueId value : values) {
      if (value >= defined.size() || !defined[value]) {
        fail("the graph is malformed: {} reads %{} before it is defined.", reader, value);
      }
    }
  };
  for (const ValueId input : graph.inputs()) defined[input] = true;
  for (const Node& node : graph.nodes()) {
    check_defined(node.inputs, node.op);
    for (const GraphPtr& nested : nested_graphs(node.attributes)) verify(*nested, rule);
    const Types expected = rule(node, graph.types(node.inputs));
    const Types declared = graph.types(node.outputs);
    if (!std::ranges::equal(expected, declared, &Type::matches)) {
      fail("the graph is malformed: {} gives ({}), but is declared to give ({}).", node.op,
           to_string(expected), to_string(declared));
    }
    for (const ValueId output : node.outputs) defined[output] = true;
  }
  check_defined(graph.outputs(), "the result");
}

}  // namespace shoal::detail
