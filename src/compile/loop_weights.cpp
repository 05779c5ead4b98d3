#include "compile/loop_weights.h"

#include <algorithm>
#include <unordered_map>

#include "base/numeric.h"
#include "ops/rules.h"
#include "ops/trace.h"

namespace shoal::detail {
namespace {

// The widest panel of the CPU's products.
constexpr std::int64_t kPanelColumns = 64;
constexpr std::int64_t kFewestSteps = 8;
// With fewer rows or more, a product takes another kernel, which packs nothing or adds in another order.
constexpr std::int64_t kFewestRows = 3;
constexpr std::int64_t kMostRows = 256;
// The result has to be copied out of its panels, which must cost far less than packing did.
constexpr std::int64_t kLeastDepthPerRow = 4;

bool is_thin_product(const Graph& graph, const Node& node) {
  if (node.op != "matmul" || node.attributes.find("operands") != nullptr) return false;
  const Type& left = graph.type(node.inputs[0]);
  if (left.dtype != DType::f32 || left.rank() != 2) return false;
  const std::int64_t rows = left.shape[0];
  return rows >= kFewestRows && rows <= kMostRows && left.shape[1] >= kLeastDepthPerRow * rows &&
         graph.type(node.outputs[0]).shape[1] > kPanelColumns;
}

bool loops_over_thin_products(const Node& node) {
  if (node.op != "scan" || node.attributes.integer("length") < kFewestSteps) return false;
  const Graph& body = *node.attributes.graph("body");
  return std::ranges::any_of(body.nodes(), [&](const Node& inner) { return is_thin_product(body, inner); });
}

/// [depth, columns] as [panels, depth, kPanelColumns]. A loop's inputs are made dense, which packs it.
Array in_panels(const Array& matrix) {
  const std::int64_t panels = ceil_div(matrix.shape(1), kPanelColumns);
  const std::int64_t missing = panels * kPanelColumns - matrix.shape(1);
  const Array whole = missing == 0 ? matrix : pad(matrix, {{0, 0}, {0, missing}});
  return swapaxes(reshape(whole, {matrix.shape(0), panels, kPanelColumns}), 0, 1);
}

Array multiply_panels(const Array& left, const Array& panels, std::int64_t columns) {
  const Array repeated = broadcast_to(left, joined({panels.shape(0)}, left.shape()));
  const Array parts = swapaxes(call(find_op("matmul"), {}, {repeated, panels}), 0, 1);
  return slice_in_dim(reshape(parts, {left.shape(0), -1}), 0, columns, 1);
}

Arrays apply_as_it_is(const Node& node, const Arrays& inputs) {
  return apply_op(find_op(node.op), node.attributes, inputs);
}

Arrays scan_with_panels(const Node& scan, const Arrays& inputs) {
  const Graph& body = *scan.attributes.graph("body");
  const auto varying =
      static_cast<std::size_t>(scan.attributes.integer("carried") + scan.attributes.integer("scanned"));
  const Arrays captures = part(inputs, varying);

  // This repeats before the loop all that the captures alone decide. What no panel needs is dropped later.
  std::unordered_map<const Node*, Array> panels;
  replay(body, joined(Arrays(varying), captures), [&](const Node& node, const Arrays& operands) {
    if (is_thin_product(body, node) && operands[1].defined()) panels[&node] = in_panels(operands[1]);
    return has_effects(node) ? Arrays(node.outputs.size()) : apply_if_defined(node, operands);
  });

  const Closure step = trace(part(body.input_types(), 0, varying), [&](const Arrays& own) {
    return replay(body, joined(own, captures), [&](const Node& node, const Arrays& operands) {
      const auto packed = panels.find(&node);
      if (packed == panels.end()) return apply_as_it_is(node, operands);
      return Arrays{multiply_panels(operands[0], packed->second, operands[1].shape(1))};
    });
  });
  return apply_op(find_op(scan.op), scan.attributes.with("body", step.graph),
                  joined(part(inputs, 0, varying), step.captures));
}

}  // namespace

GraphPtr with_packed_loop_weights(const Graph& graph) {
  if (std::ranges::none_of(graph.nodes(), loops_over_thin_products)) return nullptr;
  return rewrite(graph, [](const Node& node, const Arrays& inputs) {
    return loops_over_thin_products(node) ? scan_with_panels(node, inputs) : apply_as_it_is(node, inputs);
  });
}

}  // namespace shoal::detail
