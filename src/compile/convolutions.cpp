#include "compile/convolutions.h"

#include <algorithm>
#include <map>
#include <utility>

#include "graph/flow.h"
#include "ops/rules.h"
#include "ops/trace.h"

namespace shoal::detail {
namespace {

/// A convolution or one of its gradients, whose weights lie [outputs, inputs, height, width]. The attribute
/// "shape" is that of its result.
const Op& define_oihw(std::string name, double (*flops)(const KernelSpec&)) {
  return define_op({
      .name = std::move(name),
      .infer =
          [](const Attributes& attributes, const Types& inputs) {
            return Types{with_shape(inputs.at(0), attributes.integers("shape"))};
          },
      .flops = flops,
  });
}

/// Every pixel of the output meets every weight once.
double flops_of_pixels(const Shape& output, const Shape& weights) {
  return 2.0 * element_count(part(output, 0, 3)) * element_count(weights);
}

const Op& kConvOihw = define_oihw("conv_oihw", [](const KernelSpec& spec) {
  return flops_of_pixels(spec.outputs[0].shape, spec.inputs[1].shape);
});
const Op& kInputGradOihw = define_oihw("conv_input_grad_oihw", [](const KernelSpec& spec) {
  return flops_of_pixels(spec.inputs[0].shape, spec.inputs[1].shape);
});
const Op& kWeightGradOihw = define_oihw("conv_weight_grad_oihw", [](const KernelSpec& spec) {
  return flops_of_pixels(spec.inputs[1].shape, spec.outputs[0].shape);
});

bool transposes_by(const Node& node, const Shape& order) {
  return node.op == "transpose" && node.attributes.integers("order") == order;
}

}  // namespace

GraphPtr with_oihw_convolutions(const Graph& graph, const Backend& backend) {
  const Shape from_oihw{2, 3, 1, 0};
  const Shape to_oihw{3, 2, 0, 1};
  if (std::ranges::none_of(graph.nodes(), [&](const Node& node) { return transposes_by(node, from_oihw); }))
    return nullptr;
  const std::vector<int> readers = count_readers(graph);
  // By value: the same weights, or the same gradient, in the stored order.
  std::map<ValueId, Array> stored;
  const auto try_op = [&](const Op& op, const Node& node, const Shape& shape, const Arrays& inputs) {
    const Attributes attributes = node.attributes.with("shape", shape);
    return backend.has_kernel(op.name, attributes, types_of(inputs)) ? call(op, attributes, inputs) : Array();
  };
  return rewrite(graph, [&](const Node& node, const Arrays& inputs) {
    Array replacement;
    if (transposes_by(node, from_oihw)) {
      stored[node.outputs[0]] = inputs[0];
    } else if ((node.op == "conv" || node.op == "conv_input_grad") && stored.contains(node.inputs[1])) {
      replacement = try_op(node.op == "conv" ? kConvOihw : kInputGradOihw, node,
                           graph.type(node.outputs[0]).shape, {inputs[0], stored[node.inputs[1]]});
    } else if (node.op == "conv_weight_grad" && readers[node.outputs[0]] == 1) {
      const Shape& hwio = graph.type(node.outputs[0]).shape;
      const Array gradient = try_op(kWeightGradOihw, node, {hwio[3], hwio[2], hwio[0], hwio[1]}, inputs);
      if (gradient.defined()) stored[node.outputs[0]] = gradient;
    } else if (transposes_by(node, to_oihw) && stored.contains(node.inputs[0])) {
      replacement = stored[node.inputs[0]];
    }
    return replacement.defined() ? Arrays{replacement} : apply_op(find_op(node.op), node.attributes, inputs);
  });
}

}  // namespace shoal::detail
