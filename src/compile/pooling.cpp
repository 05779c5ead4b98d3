#include "compile/pooling.h"

#include <algorithm>
#include <unordered_map>
#include <vector>

#include "ops/rules.h"
#include "ops/trace.h"
#include "ops/window.h"

namespace shoal::detail {
namespace {

// The max_pool of relu(x + bias), and which pixel each maximum first came from, as the back end numbers them.
// That choice is -1 where the ReLU lets no gradient through.
const Op& kChoose = define_op({
    .name = "max_pool_choose",
    .infer =
        [](const Attributes& attributes, const Types& inputs) {
          const Type pooled = find_op("max_pool").infer(attributes, inputs).front();
          return Types{pooled, {DType::i32, pooled.shape}};
        },
});

// From the maxima's cotangent and those choices; "size" is the input's.
const Op& kUnpool = define_op({
    .name = "max_unpool",
    .infer = [](const Attributes& attributes,
                const Types& inputs) { return find_op("sum_pool_grad").infer(attributes, inputs); },
});

class PoolingRewriter {
 public:
  PoolingRewriter(const Graph& graph, const Backend& backend)
      : graph_(graph),
        backend_(backend),
        producers_(graph.value_count()),
        needed_whole_(graph.value_count()),
        operands_(graph.value_count()) {
    for (const Node& node : graph.nodes()) {
      for (const ValueId output : node.outputs) producers_[output] = &node;
      if (node.op == "max_pool" || node.op == "max_pool_grad" || node.op == "relu_grad") continue;
      for (const ValueId input : node.inputs) needed_whole_[input] = true;
    }
    for (const ValueId output : graph.outputs()) needed_whole_[output] = true;
  }

  [[nodiscard]] bool can_pool_early(const Node& node) const {
    if (node.op != "max_pool" || made_by("relu", node.inputs[0]) == nullptr || needed_whole_[node.inputs[0]])
      return false;
    // The maximum of a window that holds only padding must not be rectified.
    const bool has_pixels = std::ranges::max(node.attributes.integers("padding")) <
                            std::ranges::min(node.attributes.integers("window"));
    return has_pixels && graph_.type(node.inputs[0]).size() > 0 &&
           backend_.has_kernel(kChoose.name, node.attributes, graph_.types(node.inputs));
  }

  Arrays apply(const Node& node, const Arrays& inputs) {
    for (std::size_t i = 0; i < inputs.size(); ++i) operands_[node.inputs[i]] = inputs[i];
    const Array replacement = can_pool_early(node)     ? pool(node)
                              : node.op == "relu_grad" ? unpool(node)
                                                       : Array();
    return replacement.defined() ? Arrays{replacement} : apply_op(find_op(node.op), node.attributes, inputs);
  }

 private:
  [[nodiscard]] const Node* made_by(std::string_view op, ValueId value) const {
    return producers_[value] != nullptr && producers_[value]->op == op ? producers_[value] : nullptr;
  }

  /// `value` as images and a bias for each channel, which may be zero.
  [[nodiscard]] Arrays images_and_bias(ValueId value) const {
    const Type& type = graph_.type(value);
    const Type bias{type.dtype, {type.shape[3]}};
    const Node* const sum = made_by("add", value);
    for (std::size_t side = 0; sum != nullptr && side < 2; ++side) {
      if (graph_.type(sum->inputs[side]).matches(type) && graph_.type(sum->inputs[1 - side]).matches(bias))
        return {operands_[sum->inputs[side]], operands_[sum->inputs[1 - side]]};
    }
    return {operands_[value], zeros_of(bias)};
  }

  Array pool(const Node& node) {
    const Node& rectifier = *producers_[node.inputs[0]];
    const Arrays chosen = apply_op(kChoose, node.attributes, images_and_bias(rectifier.inputs[0]));
    choices_[node.outputs[0]] = chosen[1];
    return chosen[0];
  }

  Array unpool(const Node& node) {
    const Node* const spread = made_by("max_pool_grad", node.inputs[1]);
    if (spread == nullptr || spread->inputs[0] != node.inputs[0] || !choices_.contains(spread->inputs[1]))
      return {};
    return call(kUnpool, spread->attributes.with("size", image_size(graph_.type(node.inputs[0]).shape)),
                {operands_[spread->inputs[2]], choices_.at(spread->inputs[1])});
  }

  const Graph& graph_;
  const Backend& backend_;
  /// By value of the graph that is being read.
  std::vector<const Node*> producers_;
  Mask needed_whole_;
  /// What stands for a value in the new graph, once a node has read it.
  Arrays operands_;
  std::unordered_map<ValueId, Array> choices_;
};

}  // namespace

GraphPtr with_early_pooling(const Graph& graph, const Backend& backend) {
  PoolingRewriter rewriter(graph, backend);
  if (std::ranges::none_of(graph.nodes(), [&](const Node& node) { return rewriter.can_pool_early(node); }))
    return nullptr;
  return rewrite(graph, [&](const Node& node, const Arrays& inputs) { return rewriter.apply(node, inputs); });
}

}  // namespace shoal::detail
