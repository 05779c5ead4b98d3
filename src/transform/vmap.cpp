#include "ops/named_axes.h"
#include "ops/rules.h"
#include "transform/batching.h"
#include "transform/mapping.h"
#include "transform/tree_trace.h"

namespace shoal::detail {

FlatResult Vmap::operator()(const FlatArguments& arguments, const TreeFunction& function) const {
  const Mapping mapping("vmap", arguments, options.in_axes, options.axis_size);
  const MapAxis axis{options.axis_name, mapping.size};
  FlatResult result;
  const Closure closure = [&] {
    const AxisBinding binding(axis);
    return trace(mapping.instance_types(arguments.leaves), keeping_skeleton(function, result.skeleton));
  }();
  const std::vector<MappedAxis> out_axes =
      resolve_out_axes("vmap", options.out_axes, closure.graph->output_types());

  const Batched inputs = mapping.moved_to_front(arguments.leaves);
  const Batched outputs = batch(
      *closure.graph,
      {joined(inputs.values, closure.captures), joined(inputs.mapped, Mask(closure.captures.size()))}, axis);
  for (std::size_t i = 0; i < out_axes.size(); ++i) {
    const Array& y = outputs.values[i];
    const MappedAxis destination = out_axes[i];
    if (!destination && outputs.mapped[i]) {
      fail(
          "vmap: result {} differs between instances, but its out-axis is kBroadcast. Give it an axis, or "
          "reduce it with psum.",
          i);
    }
    result.leaves.push_back(
        destination ? moveaxis(outputs.mapped[i] ? y : repeat_in_front(y, axis.size), 0, *destination) : y);
  }
  return result;
}

}  // namespace shoal::detail
