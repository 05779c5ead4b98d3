#include "compile/products.h"

#include <optional>
#include <unordered_map>

#include "base/numeric.h"
#include "ops/promotion.h"
#include "ops/rules.h"
#include "ops/trace.h"
#include "shoal/linalg.h"
#include "shoal/manipulation.h"

namespace shoal::detail {
namespace {

// A matmul whose sums stay in the "result" dtype. A third input is added to every row.
const Op& kProduct = define_op({
    .name = "product",
    .infer =
        [](const Attributes& attributes, const Types& inputs) {
          Shape shape = inputs.at(0).shape;
          shape.back() = inputs.at(1).shape.back();
          return Types{{attributes.dtype("result"), shape}};
        },
    .decompose =
        [](const Attributes& attributes, const Arrays& inputs) {
          const DType dtype = attributes.dtype("result");
          const Array product = matmul(astype(inputs[0], dtype), astype(inputs[1], dtype));
          return Arrays{inputs.size() > 2 ? product + inputs[2] : product};
        },
    .flops =
        [](const KernelSpec& spec) { return 2.0 * spec.outputs[0].size() * spec.inputs[0].shape.back(); },
});

class Rewriter {
 public:
  Rewriter(const Graph& graph, const Backend& backend) : backend_(backend), readers_(graph.value_count()) {
    for (const Node& node : graph.nodes()) {
      for (const ValueId input : node.inputs) ++readers_[input];
    }
    for (const ValueId output : graph.outputs()) ++readers_[output];
  }

  Arrays apply(const Node& node, const Arrays& inputs) {
    const Arrays outputs = replacement(node, inputs);
    for (std::size_t i = 0; i < outputs.size(); ++i) origins_[node.outputs[i]] = {&node, inputs, i};
    return outputs;
  }

 private:
  struct Origin {
    const Node* node;
    Arrays inputs;
    std::size_t output;
  };

  static bool is_rounded(const Node& node) { return node.attributes.find("operands") != nullptr; }

  Arrays replacement(const Node& node, const Arrays& inputs) {
    if (node.op == "matmul" && is_rounded(node)) return {product(node, inputs, {})};
    if (is_rounded(node)) {
      if (std::optional<Arrays> outputs = in_half(node, inputs)) return std::move(*outputs);
    }
    for (std::size_t side = 0; node.op == "add" && side < 2; ++side) {
      const Array sum = with_bias(node.inputs[side], inputs[side], inputs[1 - side]);
      if (sum.defined()) return {sum};
    }
    return apply_op(find_op(node.op), node.attributes, inputs);
  }

  /// `x` in `dtype`. It is rounded before it is transposed or repeated, so that every view shares one copy.
  Array rounded(ValueId value, const Array& x, DType dtype) {
    if (const auto half = halves_.find(value); half != halves_.end()) return astype(half->second, dtype);
    const auto found = origins_.find(value);
    if (found == origins_.end()) return astype(x, dtype);
    const auto& [node, inputs, output] = found->second;
    const Op& op = find_op(node->op);
    if (!op.view || inputs[0].size() > x.size()) return astype(x, dtype);
    return apply_op(op, node->attributes, {rounded(node->inputs[0], inputs[0], dtype)})[output];
  }

  /// The fastest kernels need rows of whole 16 bytes. On a long axis, such as a vocabulary, that pays for a
  /// copy.
  static std::int64_t padding_of(std::int64_t extent) {
    constexpr std::int64_t kLong = 1024;
    constexpr std::int64_t kGranule = 8;
    return extent < kLong ? 0 : round_up(extent, kGranule) - extent;
  }

  /// An operand, rounded and padded with zeros. A matrix and its transpose share one copy.
  Array prepared(ValueId value, const Array& x, DType dtype) {
    const int rank = x.ndim();
    std::vector<std::pair<std::int64_t, std::int64_t>> widths(rank);
    for (const int axis : {rank - 2, rank - 1}) widths[axis].second = padding_of(x.shape(axis));
    if (widths[rank - 2].second + widths[rank - 1].second == 0) return rounded(value, x, dtype);
    if (const auto found = origins_.find(value); found != origins_.end() && rank == 2) {
      const auto& [node, inputs, output] = found->second;
      if (node->op == "transpose")
        return call(find_op(node->op), node->attributes, {prepared(node->inputs[0], inputs[0], dtype)});
    }
    return pad(rounded(value, x, dtype), widths);
  }

  Array product(const Node& matmul, Arrays operands, Arrays bias) {
    Shape shape = operands[0].shape();
    shape.back() = operands[1].shape(-1);
    for (std::size_t i = 0; is_rounded(matmul) && i < operands.size(); ++i)
      operands[i] = prepared(matmul.inputs[i], operands[i], matmul.attributes.dtype("operands"));
    if (const std::int64_t extra = operands[1].shape(-1) - shape.back(); extra > 0 && !bias.empty())
      bias[0] = pad(bias[0], {{0, extra}});
    const Array result = call(kProduct, {{"result", DType::f32}}, joined(operands, bias));
    return result.shape() == shape ? result : slice(result, Shape(shape.size()), shape);
  }

  /// Attention and its gradient, if the back end has them in 16 bits. The log-sums, of rank 3, stay f32.
  std::optional<Arrays> in_half(const Node& node, const Arrays& inputs) {
    const Op& op = find_op(node.op);
    Arrays operands = inputs;
    for (std::size_t i = 0; i < operands.size(); ++i) {
      if (inputs[i].ndim() == 4)
        operands[i] = rounded(node.inputs[i], inputs[i], node.attributes.dtype("operands"));
    }
    if (!backend_.has_kernel(op.name, node.attributes, types_of(operands))) return std::nullopt;
    const Arrays outputs = apply_op(op, node.attributes, operands);
    for (std::size_t i = 0; i < outputs.size(); ++i) halves_[node.outputs[i]] = outputs[i];
    return convert(outputs, op.infer(node.attributes, types_of(inputs)));
  }

  /// `x + bias` as one product, if `x` is a matmul that nothing else reads. Otherwise undefined.
  Array with_bias(ValueId value, const Array& x, const Array& bias) {
    if (x.dtype() != DType::f32 || x.ndim() < 2 || bias.shape() != Shape{x.shape(-1)}) return {};
    for (auto found = origins_.find(value); found != origins_.end() && readers_[found->first] == 1;) {
      const auto& [node, inputs, output] = found->second;
      if (node->op == "matmul" && inputs[0].ndim() == 2 && inputs[1].shape(1) == bias.size())
        return reshape(product(*node, inputs, {bias}), x.shape());
      if (node->op != "reshape") break;
      found = origins_.find(node->inputs[0]);
    }
    return {};
  }

  const Backend& backend_;
  /// By value of the graph that is being read.
  std::vector<int> readers_;
  std::unordered_map<ValueId, Origin> origins_;
  std::unordered_map<ValueId, Array> halves_;
};

}  // namespace

GraphPtr for_matrix_units(const Graph& graph, const Backend& backend) {
  const Type matrix{DType::bf16, {1, 1}};
  if (!backend.has_kernel(kProduct.name, {{"result", DType::f32}}, {matrix, matrix})) return nullptr;
  Rewriter rewriter(graph, backend);
  return rewrite(graph, [&](const Node& node, const Arrays& inputs) { return rewriter.apply(node, inputs); });
}

}  // namespace shoal::detail
