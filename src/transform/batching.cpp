#include "transform/batching.h"

#include <algorithm>
#include <utility>

#include "ops/named_axes.h"
#include "ops/rules.h"
#include "ops/trace.h"
#include "transform/scan.h"

namespace shoal::detail {
namespace {

Batched batch_decomposition(const Batching& call) {
  Types types = types_of(call.inputs);
  for (std::size_t i = 0; i < types.size(); ++i) types[i] = call.mapped[i] ? row_type(types[i]) : types[i];
  const Closure parts =
      trace(types, [&](const Arrays& operands) { return call.op.decompose(call.attributes, operands); });
  return batch(*parts.graph, {call.inputs, call.mapped}, call.axis);
}

Batched batch_by_looping(const Batching& call) {
  return all_mapped(
      scan_arrays({call.axis.size}, {}, selected(call.inputs, call.mapped), [&](const Arrays& rows) {
        return apply_op(call.op, call.attributes, replaced(call.inputs, call.mapped, rows));
      }));
}

Batched batch_op(const Batching& call) {
  if (call.op.batch) {
    if (std::optional<Batched> result = call.op.batch(call)) return std::move(*result);
  }
  return call.op.decompose ? batch_decomposition(call) : batch_by_looping(call);
}

}  // namespace

Batched batch(const Graph& graph, const Batched& inputs, const MapAxis& axis) {
  Mask is_mapped(graph.value_count());
  for (const ValueId value : selected(graph.inputs(), inputs.mapped)) is_mapped[value] = true;
  Arrays outputs = replay(graph, inputs.values, [&](const Node& node, const Arrays& operands) {
    const Op& op = find_op(node.op);
    const Mask mapped = flags_of(is_mapped, node.inputs);
    if (std::ranges::count(mapped, true) == 0 && !uses_axis(node, axis.name))
      return apply_op(op, node.attributes, operands);
    Batched result = batch_op({op, node.attributes, operands, mapped, axis});
    for (const ValueId value : selected(node.outputs, result.mapped)) is_mapped[value] = true;
    return std::move(result.values);
  });
  return {std::move(outputs), flags_of(is_mapped, graph.outputs())};
}

Mask mapped_outputs(const Graph& graph, const Mask& mapped, const MapAxis& axis) {
  Types types = graph.input_types();
  for (std::size_t i = 0; i < types.size(); ++i)
    types[i] = mapped[i] ? stacked_type(types[i], axis.size) : types[i];
  Mask outputs;
  trace(types, [&](const Arrays& inputs) {
    outputs = batch(graph, {inputs, mapped}, axis).mapped;
    return Arrays{};
  });
  return outputs;
}

Arrays spread_to(const Batched& batched, const Mask& wanted, const MapAxis& axis) {
  Arrays values = batched.values;
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (wanted[i] && !batched.mapped[i]) values[i] = repeat_in_front(values[i], axis.size);
  }
  return values;
}

Arrays spread_all(const Batched& batched, const MapAxis& axis) {
  return spread_to(batched, Mask(batched.values.size(), true), axis);
}

Arrays swap_leading(Arrays arrays, const Mask& flagged) {
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    if (flagged[i]) arrays[i] = swapaxes(arrays[i], 0, 1);
  }
  return arrays;
}

Mask either(Mask a, const Mask& b) {
  for (std::size_t i = 0; i < a.size(); ++i) a[i] = a[i] || b[i];
  return a;
}

}  // namespace shoal::detail
