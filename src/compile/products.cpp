#include "compile/products.h"

#include <algorithm>
#include <optional>
#include <unordered_map>
#include <unordered_set>

#include "base/numeric.h"
#include "compile/losses.h"
#include "graph/flow.h"
#include "ops/promotion.h"
#include "ops/rules.h"
#include "ops/trace.h"
#include "shoal/linalg.h"
#include "shoal/manipulation.h"
#include "shoal/math.h"

namespace shoal::detail {
namespace {

// A matmul that sums in f32, and rounds once to the "result" dtype. A third input is added to every row.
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
          const Array product = matmul(astype(inputs[0], DType::f32), astype(inputs[1], DType::f32));
          return Arrays{
              astype(inputs.size() > 2 ? product + inputs[2] : product, attributes.dtype("result"))};
        },
    .flops =
        [](const KernelSpec& spec) { return 2.0 * spec.outputs[0].size() * spec.inputs[0].shape.back(); },
});

// attention_grad, with the three gradients side by side along the heads. That is how they reach a layer that
// projects queries, keys and values in one product.
const Op& kJoinedAttentionGrad = define_op({
    .name = "attention_grad_joined",
    .infer =
        [](const Attributes& /*attributes*/, const Types& inputs) {
          Type all = inputs.at(0);
          all.shape[2] *= 3;
          return Types{all};
        },
    .decompose =
        [](const Attributes& attributes, const Arrays& inputs) {
          return Arrays{concatenate(apply_op(find_op("attention_grad"), attributes, inputs), 2)};
        },
    .flops = [](const KernelSpec& spec) { return find_op("attention_grad").flops(spec); },
});

bool is_rounded(const Node& node) { return node.attributes.find("operands") != nullptr; }

/// The fastest kernels need rows of whole 16 bytes. On a long axis, such as a vocabulary, that pays for a
/// copy, whose rows then fill whole cache lines.
std::int64_t padded_extent(std::int64_t extent) {
  constexpr std::int64_t kLong = 1024;
  constexpr std::int64_t kGranule = 8;
  constexpr std::int64_t kLine = 64;
  return extent < kLong || extent % kGranule == 0 ? extent : round_up(extent, kLine);
}

Array padded_to(const Array& x, const Shape& shape) {
  std::vector<std::pair<std::int64_t, std::int64_t>> widths;
  for (const std::int64_t extent : shape) widths.emplace_back(0, extent - x.shape()[widths.size()]);
  return pad(x, widths);
}

/// Flash attention is asked for as many key heads as query heads, so each is repeated for its `group`. That
/// takes memory in proportion to the context, where plain ops would take its square.
Array with_repeated_heads(const Array& x, std::int64_t group) {
  const Shape& shape = x.shape();
  return reshape(broadcast_to(expand_dims(x, 3), {shape[0], shape[1], shape[2], group, shape[3]}),
                 {shape[0], shape[1], shape[2] * group, shape[3]});
}

/// The gradient of that, in f32.
Array with_summed_heads(const Array& x, std::int64_t group) {
  const Shape& shape = x.shape();
  return sum(reshape(astype(x, DType::f32), {shape[0], shape[1], shape[2] / group, group, shape[3]}), 3);
}

class ProductRewriter {
 public:
  ProductRewriter(const Graph& graph, const Backend& backend)
      : graph_(graph), backend_(backend), readers_(count_readers(graph)) {}

  Arrays apply(const Node& node, const Arrays& inputs) {
    std::optional<Arrays> outputs = replacement(node, inputs);
    if (!outputs) outputs = apply_op(find_op(node.op), node.attributes, inputs);
    for (std::size_t i = 0; i < outputs->size(); ++i) {
      origins_[node.outputs[i]] = {&node, inputs, i};
      (*outputs)[i] = as_value(node.outputs[i], (*outputs)[i]);
    }
    return std::move(*outputs);
  }

 private:
  struct Origin {
    const Node* node;
    Arrays inputs;
    std::size_t output;
  };

  /// Nothing if the node stays. The results may be in 16 bits, and padded.
  std::optional<Arrays> replacement(const Node& node, const Arrays& inputs) {
    if (node.op == "matmul" && is_rounded(node)) return Arrays{product(node, inputs, {})};
    if (is_rounded(node)) return in_half(find_op(node.op), node, inputs);
    if (node.op == kFusedLossOp) return loss(node, inputs);
    if (node.op == "add") return with_bias(node, inputs);
    if (node.op == "concatenate") return joined_gradients(node);
    if (const Origin* matmul = node.op == "transpose" ? sole_origin(node.inputs[0]) : nullptr;
        matmul != nullptr && matmul->node->op == "matmul" && inputs[0].ndim() == 2)
      return Arrays{product(*matmul->node, matmul->inputs, {}, /*transposed=*/true)};
    return find_op(node.op).view ? view_of_half(node) : std::nullopt;
  }

  /// `x` with the type of `value`. What it was before is remembered, for readers that can take it so.
  Array as_value(ValueId value, Array x) {
    const Type& type = graph_.type(value);
    if (x.shape() != type.shape) {
      if (x.dtype() != type.dtype) padded_[value] = x;
      x = slice(x, Shape(type.shape.size()), type.shape);
    }
    if (x.dtype() == type.dtype) return x;
    halves_[value] = x;
    return convert(x, type.dtype, type.weak);
  }

  /// Null unless one node alone reads `value`.
  [[nodiscard]] const Origin* sole_origin(ValueId value) const {
    const auto found = origins_.find(value);
    return found != origins_.end() && readers_[value] == 1 ? &found->second : nullptr;
  }

  /// Views come before the widening, so that the loop which reads one can widen it on the way.
  [[nodiscard]] std::optional<Arrays> view_of_half(const Node& node) const {
    const auto half = halves_.find(node.inputs[0]);
    if (half == halves_.end()) return std::nullopt;
    if (const auto padded = padded_.find(half->first); padded != padded_.end() && node.op == "reshape") {
      const Array& all = padded->second;
      Shape shape = graph_.type(node.outputs[0]).shape;
      if (!shape.empty() && shape.back() == half->second.shape(-1)) {
        shape.back() = all.shape(-1);
        if (element_count(shape) == all.size()) return Arrays{reshape(all, shape)};
      }
    }
    return apply_op(find_op(node.op), node.attributes, {half->second});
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

  /// An operand, rounded and padded with zeros. A matrix and its transpose share one copy.
  Array prepared(ValueId value, const Array& x, DType dtype) {
    Shape shape = x.shape();
    for (const int axis : {x.ndim() - 2, x.ndim() - 1}) shape[axis] = padded_extent(shape[axis]);
    if (shape == x.shape()) return rounded(value, x, dtype);
    if (const auto found = origins_.find(value); found != origins_.end() && x.ndim() == 2) {
      const auto& [node, inputs, output] = found->second;
      if (node->op == "transpose") return transpose(prepared(node->inputs[0], inputs[0], dtype));
    }
    const auto padded = padded_.find(value);
    const bool is_ready = padded != padded_.end() && padded->second.dtype() == dtype &&
                          padded->second.shape() == shape && zero_padded_.contains(source_of(value));
    return is_ready ? padded->second : padded_to(rounded(value, x, dtype), shape);
  }

  /// The value that `value` is a reshaping of.
  [[nodiscard]] ValueId source_of(ValueId value) const {
    const Node& node = *origins_.at(value).node;
    return node.op == "reshape" ? source_of(node.inputs[0]) : value;
  }

  /// A weight's gradient, whose left operand is the transposed examples, is summed further and stays f32.
  [[nodiscard]] DType result_dtype(const Node& matmul) const {
    const auto left = origins_.find(matmul.inputs[0]);
    const bool sums_examples = left != origins_.end() && left->second.node->op == "transpose";
    return is_rounded(matmul) && !sums_examples ? matmul.attributes.dtype("operands")
                                                : graph_.type(matmul.outputs[0]).dtype;
  }

  /// A product can write its own transpose, which spares its readers a pass against the grain.
  Array product(const Node& matmul, Arrays operands, const Array& bias, bool transposed = false) {
    for (std::size_t i = 0; is_rounded(matmul) && i < operands.size(); ++i)
      operands[i] = prepared(matmul.inputs[i], operands[i], matmul.attributes.dtype("operands"));
    if (transposed) operands = {transpose(operands[1]), transpose(operands[0])};
    if (!is_rounded(matmul) && !bias.defined()) return call(find_op(matmul.op), matmul.attributes, operands);
    const DType dtype = result_dtype(matmul);
    if (bias.defined()) operands.push_back(padded_to(astype(bias, dtype), {operands[1].shape(-1)}));
    return call(kProduct, {{"result", dtype}}, operands);
  }

  /// Attention, convolutions and their gradients, if the back end has them in 16 bits. The log-sums of
  /// attention, of rank 3, stay f32.
  std::optional<Arrays> in_half(const Op& op, const Node& node, Arrays operands) {
    for (std::size_t i = 0; i < operands.size(); ++i) {
      if (operands[i].ndim() == 4)
        operands[i] = rounded(node.inputs[i], operands[i], node.attributes.dtype("operands"));
    }
    const bool is_attention = op.name == "attention" || op.name == "attention_grad";
    const std::int64_t group =
        is_attention && operands[1].size() > 0 ? operands[0].shape(2) / operands[1].shape(2) : 1;
    for (std::size_t i = 1; i <= 2 && group > 1; ++i) operands[i] = with_repeated_heads(operands[i], group);
    if (!backend_.has_kernel(op.name, node.attributes, types_of(operands))) return std::nullopt;
    Arrays results = apply_op(op, node.attributes, operands);
    for (std::size_t i = 1; i <= 2 && group > 1 && op.name == "attention_grad"; ++i)
      results[i] = with_summed_heads(results[i], group);
    return results;
  }

  std::optional<Arrays> joined_gradients(const Node& concatenation) {
    const Origin* const first = sole_origin(concatenation.inputs[0]);
    if (first == nullptr || first->node->op != "attention_grad" || !is_rounded(*first->node) ||
        first->node->outputs != concatenation.inputs || concatenation.attributes.integer("axis") != 2 ||
        !std::ranges::all_of(concatenation.inputs, [&](ValueId part) { return readers_[part] == 1; }))
      return std::nullopt;
    return in_half(kJoinedAttentionGrad, *first->node, first->inputs);
  }

  /// The loss reads logits as their product left them, and gives their gradient in that form.
  std::optional<Arrays> loss(const Node& node, Arrays inputs) {
    const auto half = halves_.find(node.inputs[0]);
    if (half == halves_.end()) return std::nullopt;
    const auto padded = padded_.find(half->first);
    const bool has_same_rows =
        padded != padded_.end() && padded->second.size() / padded->second.shape(-1) == inputs[1].size();
    inputs[0] = has_same_rows ? padded->second : half->second;
    zero_padded_.insert(node.outputs.back());
    return apply_op(find_op(node.op), node.attributes, inputs);
  }

  /// A sum as one product, if one term is a bias and the other a matmul that nothing else reads.
  std::optional<Arrays> with_bias(const Node& sum, const Arrays& terms) {
    for (std::size_t side = 0; side < 2; ++side) {
      const Array& x = terms[side];
      const Array& bias = terms[1 - side];
      if (x.dtype() != DType::f32 || x.ndim() < 2 || bias.shape() != Shape{x.shape(-1)}) continue;
      const Origin* origin = sole_origin(sum.inputs[side]);
      while (origin != nullptr && origin->node->op == "reshape")
        origin = sole_origin(origin->node->inputs[0]);
      if (origin == nullptr || origin->node->op != "matmul" || origin->inputs[0].ndim() != 2 ||
          origin->inputs[1].shape(1) != bias.size())
        continue;
      const Array rows =
          slice_in_dim(product(*origin->node, origin->inputs, bias), 0, origin->inputs[0].shape(0));
      return Arrays{reshape(rows, joined(part(x.shape(), 0, x.ndim() - 1), {rows.shape(1)}))};
    }
    return std::nullopt;
  }

  const Graph& graph_;
  const Backend& backend_;
  /// By value of the graph that is being read.
  std::vector<int> readers_;
  std::unordered_map<ValueId, Origin> origins_;
  /// The values that were made in 16 bits, and those of them that were made with padding.
  std::unordered_map<ValueId, Array> halves_, padded_;
  /// A loss writes zeros into its padding. That of a product is NaN beside an infinite operand.
  std::unordered_set<ValueId> zero_padded_;
};

}  // namespace

bool has_matrix_units(const Backend& backend) {
  const Type matrix{DType::bf16, {1, 1}};
  return backend.has_kernel(kProduct.name, {{"result", DType::f32}}, {matrix, matrix});
}

GraphPtr for_matrix_units(const Graph& graph, const Backend& backend) {
  ProductRewriter rewriter(graph, backend);
  return rewrite(graph, [&](const Node& node, const Arrays& inputs) { return rewriter.apply(node, inputs); });
}

}  // namespace shoal::detail
