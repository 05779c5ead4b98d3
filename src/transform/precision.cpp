#include "shoal/precision.h"

#include <algorithm>
#include <array>

#include "ops/rules.h"
#include "transform/tree_trace.h"

namespace shoal::detail {
namespace {

constexpr std::array<std::string_view, 6> kRoundedOps{"matmul", "attention",       "attention_grad",
                                                      "conv",   "conv_input_grad", "conv_weight_grad"};

struct ApplyRounded {
  Arrays operator()(const Node& node, const Arrays& inputs) const {
    Attributes attributes = rewrite_nested(node.attributes, ApplyRounded{});
    if (std::ranges::count(kRoundedOps, node.op) > 0 && inputs[0].dtype() == DType::f32)
      attributes = attributes.with("operands", DType::bf16);
    return apply_op(find_op(node.op), attributes, inputs);
  }
};

struct ApplyRowwise {
  Arrays operator()(const Node& node, const Arrays& inputs) const {
    Attributes attributes = rewrite_nested(node.attributes, ApplyRowwise{});
    if (node.op == "matmul") attributes = attributes.with("rowwise", std::int64_t{1});
    return apply_op(find_op(node.op), attributes, inputs);
  }
};

FlatResult replay_function(const FlatArguments& arguments, const TreeFunction& function, const auto& apply) {
  FlatResult result;
  const Closure closure = trace(types_of(arguments.leaves), keeping_skeleton(function, result.skeleton));
  result.leaves = replay(*closure.graph, joined(arguments.leaves, closure.captures), apply);
  return result;
}

}  // namespace

FlatResult MixedPrecision::operator()(const FlatArguments& arguments, const TreeFunction& function) const {
  return replay_function(arguments, function, ApplyRounded{});
}

FlatResult BatchInvariant::operator()(const FlatArguments& arguments, const TreeFunction& function) const {
  return replay_function(arguments, function, ApplyRowwise{});
}

}  // namespace shoal::detail
