#include "compile/cost.h"

#include "compile/compile.h"
#include "ops/op.h"

namespace shoal::detail {
namespace {

/// Of each nested graph, from `cost_once`.
Cost nested_cost(const Attributes& attributes, FunctionRef<Cost(const Graph&)> cost_once) {
  Cost total;
  for (const GraphPtr& graph : nested_graphs(attributes)) total += cost_once(*graph);
  const double runs =
      attributes.find("length") != nullptr ? static_cast<double>(attributes.integer("length")) : 1;
  return {runs * total.flops, runs * total.bytes};
}

}  // namespace

Cost cost_of(const Graph& graph, const Node& node) {
  if (!nested_graphs(node.attributes).empty()) {
    return nested_cost(node.attributes, [](const Graph& body) {
      Cost total;
      for (const Node& inner : body.nodes()) total += cost_of(body, inner);
      return total;
    });
  }
  const Op& op = find_op(node.op);
  if (op.view || node.inputs.empty()) return {};
  KernelSpec spec{node.op, node.attributes, {}, graph.types(node.outputs)};
  for (const Type& type : graph.types(node.inputs)) spec.inputs.push_back(Layout::dense(type));
  return {op.flops != nullptr ? op.flops(spec) : 0, bytes_touched(spec)};
}

Cost cost_of(const Step& step, const Backend& backend) {
  if (step.spec.op == kFusedOp || nested_graphs(step.spec.attributes).empty())
    return {step.flops, bytes_touched(step.spec)};
  return nested_cost(step.spec.attributes, [&](const Graph& body) {
    Cost total;
    for (const Step& inner : compile(body, backend).steps) total += cost_of(inner, backend);
    return total;
  });
}

}  // namespace shoal::detail
