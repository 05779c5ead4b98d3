#include "compile/accumulation.h"

#include <algorithm>
#include <map>

#include "graph/flow.h"
#include "ops/rules.h"
#include "ops/trace.h"

namespace shoal::detail {
namespace {

/// The matmul of the first two inputs, plus the third.
const Op& kMatmulAdd = define_op({
    .name = "matmul_add",
    .infer = [](const Attributes& /*attributes*/, const Types& inputs) { return Types{inputs.at(2)}; },
    .flops = [](const KernelSpec& spec) { return find_op("matmul").flops(spec); },
});

}  // namespace

GraphPtr with_accumulating_products(const Graph& graph, const Backend& backend) {
  const std::vector<int> readers = count_readers(graph);
  const std::vector<std::size_t> producers = producers_in(graph);
  // By the value of a product: its operands in the new graph.
  std::map<ValueId, Arrays> operands;
  for (const ValueId output : graph.outputs()) {
    if (producers[output] == kNoNode || graph.nodes()[producers[output]].op != "add") continue;
    const ValueIds& terms = graph.nodes()[producers[output]].inputs;
    if (producers[terms[0]] != kNoNode || producers[terms[1]] == kNoNode || readers[terms[1]] != 1) continue;
    const Node& product = graph.nodes()[producers[terms[1]]];
    const Types types = graph.types(joined(product.inputs, {terms[0]}));
    if (product.op == "matmul" && types.back() == graph.type(output) &&
        types.back().matches(graph.type(terms[1])) &&
        backend.has_kernel(kMatmulAdd.name, product.attributes, types))
      operands[terms[1]] = {};
  }
  if (operands.empty()) return nullptr;
  return rewrite(graph, [&](const Node& node, const Arrays& inputs) {
    if (node.op == "matmul" && operands.contains(node.outputs[0])) operands[node.outputs[0]] = inputs;
    if (node.op != "add" || !operands.contains(node.inputs[1]))
      return apply_op(find_op(node.op), node.attributes, inputs);
    return apply_op(kMatmulAdd, graph.nodes()[producers[node.inputs[1]]].attributes,
                    joined(operands[node.inputs[1]], {inputs[0]}));
  });
}

}  // namespace shoal::detail
