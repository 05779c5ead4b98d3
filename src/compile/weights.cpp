#include "compile/weights.h"

#include <algorithm>
#include <unordered_map>

#include "base/numeric.h"
#include "ops/rules.h"
#include "ops/trace.h"

namespace shoal::detail {
namespace {

/// Up to this many rows, a product is bound by reading its weights, and a widened copy would double its time.
constexpr std::int64_t kMostThinRows = 8;

/// A matmul of f32 [rows, depth] and a matrix of f32 or of 16-bit floats.
const Op& define_weight_product(std::string name) {
  return define_op({
      .name = std::move(name),
      .infer =
          [](const Attributes& /*attributes*/, const Types& inputs) {
            return Types{{DType::f32, {inputs.at(0).shape.front(), inputs.at(1).shape.back()}}};
          },
      .decompose =
          [](const Attributes& attributes, const Arrays& inputs) {
            return apply_op(find_op("matmul"), attributes, {inputs[0], astype(inputs[1], DType::f32)});
          },
      .flops =
          [](const KernelSpec& spec) { return 2.0 * spec.outputs[0].size() * spec.inputs[0].shape.back(); },
  });
}

const Op& kWideningMatmul = define_weight_product("widening_matmul");
// The bits of a row do not depend on how many others there are.
const Op& kRowwiseMatmul = define_weight_product("rowwise_matmul");

bool widens_matrix(const Graph& graph, const Node& node) {
  if (node.op != "cast") return false;
  const Type& stored = graph.type(node.inputs[0]);
  return stored.rank() == 2 && is_half(stored.dtype) && graph.type(node.outputs[0]).dtype == DType::f32;
}

bool is_marked_rowwise(const Node& node) {
  return node.op == "matmul" && node.attributes.find("rowwise") != nullptr;
}

}  // namespace

GraphPtr with_weight_products(const Graph& graph, const Backend& backend) {
  const Type matrix{DType::f32, {1, 1}};
  const auto may_change = [&](const Node& node) {
    return widens_matrix(graph, node) || is_marked_rowwise(node);
  };
  if (std::ranges::none_of(graph.nodes(), may_change) ||
      !backend.has_kernel(kRowwiseMatmul.name, {}, {matrix, matrix}))
    return nullptr;
  // By f32 value: the same in 16 bits.
  std::unordered_map<ValueId, Array> narrow;
  return rewrite(graph, [&](const Node& node, const Arrays& inputs) {
    const Op& op = find_op(node.op);
    if (widens_matrix(graph, node)) narrow[node.outputs[0]] = inputs[0];
    if (op.view && node.outputs.size() == 1 && narrow.contains(node.inputs[0]))
      narrow[node.outputs[0]] = call(op, node.attributes, {Array(narrow[node.inputs[0]])});
    if (node.op != "matmul" || inputs[0].ndim() != 2 || inputs[0].dtype() != DType::f32 ||
        inputs[0].size() == 0 || inputs[1].size() == 0)
      return apply_op(op, node.attributes, inputs);
    const bool is_narrow = narrow.contains(node.inputs[1]);
    const Arrays operands{inputs[0], is_narrow ? narrow[node.inputs[1]] : inputs[1]};
    if (node.attributes.find("operands") == nullptr &&
        (is_marked_rowwise(node) || (is_narrow && inputs[0].shape(0) <= kMostThinRows)))
      return apply_op(kRowwiseMatmul, {}, operands);
    return apply_op(is_narrow ? kWideningMatmul : op, node.attributes, operands);
  });
}

}  // namespace shoal::detail
