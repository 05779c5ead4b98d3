#include "compile/loop_weights.h"

#include <algorithm>
#include <unordered_map>

#include "base/numeric.h"
#include "compile/simplify.h"
#include "ops/rules.h"
#include "ops/trace.h"

namespace shoal::detail {
namespace {

constexpr std::int64_t kFewestSteps = 8;
// Fewer rows are multiplied without packing.
constexpr std::int64_t kFewestRows = 3;
// More rows repay their packing.
constexpr std::int64_t kMostRows = 128;
// The result has to be copied out of its panels, which must cost far less than packing did.
constexpr std::int64_t kLeastDepthPerRow = 4;
// The zeros that fill the last panel are multiplied too.
constexpr std::int64_t kFewestPanels = 4;
// The copies of one loop are all alive while it runs.
constexpr std::size_t kMostPackedBytes = std::size_t{32} << 20;

bool is_long_scan(const Node& node) {
  return node.op == "scan" && node.attributes.integer("length") >= kFewestSteps;
}

bool is_thin_product(const Graph& graph, const Node& node, std::int64_t panel_columns) {
  if (node.op != "matmul" || node.attributes.find("operands") != nullptr) return false;
  const Type& left = graph.type(node.inputs[0]);
  if (left.dtype != DType::f32 || left.rank() != 2) return false;
  const std::int64_t rows = left.shape[0];
  return rows >= kFewestRows && rows <= kMostRows && left.shape[1] >= kLeastDepthPerRow * rows &&
         graph.type(node.outputs[0]).shape[1] >= kFewestPanels * panel_columns;
}

/// [depth, columns] as [panels, depth, panel_columns]. A loop's inputs are made dense, which packs it.
Array in_panels(const Array& matrix, std::int64_t panel_columns) {
  const std::int64_t panels = ceil_div(matrix.shape(1), panel_columns);
  const std::int64_t missing = panels * panel_columns - matrix.shape(1);
  const Array whole = missing == 0 ? matrix : pad(matrix, {{0, 0}, {0, missing}});
  return swapaxes(reshape(whole, {matrix.shape(0), panels, panel_columns}), 0, 1);
}

Array multiply_panels(const Array& left, const Array& panels, std::int64_t columns) {
  const Array repeated = broadcast_to(left, joined({panels.shape(0)}, left.shape()));
  const Array parts = swapaxes(call(find_op("matmul"), {}, {repeated, panels}), 0, 1);
  return slice_in_dim(reshape(parts, {left.shape(0), -1}), 0, columns, 1);
}

/// By value of `body`, the panels of the right operands that are views of `shared` or of constants. `shared`
/// has `Array()` for each input that changes from step to step.
std::unordered_map<ValueId, Array> pack_weights(const Graph& body, const Arrays& shared,
                                                std::int64_t panel_columns) {
  std::unordered_map<ValueId, Array> panels;
  std::size_t bytes = 0;
  replay(body, shared, [&](const Node& node, const Arrays& inputs) {
    if (is_thin_product(body, node, panel_columns) && inputs[1].defined() &&
        !panels.contains(node.inputs[1])) {
      if (const std::size_t more = type_of(inputs[1]).bytes(); bytes + more <= kMostPackedBytes) {
        panels[node.inputs[1]] = in_panels(inputs[1], panel_columns);
        bytes += more;
      }
    }
    return find_op(node.op).view ? apply_if_defined(node, inputs) : Arrays(node.outputs.size());
  });
  return panels;
}

Arrays apply_as_it_is(const Node& node, const Arrays& inputs) {
  return apply_op(find_op(node.op), node.attributes, inputs);
}

Arrays scan_with_panels(const Node& scan, const Arrays& inputs, const Backend& backend) {
  // That drops the products that nothing needs, and brings out those inside composite ops.
  const Graph body = simplify(*scan.attributes.graph("body"), backend);
  const auto changing =
      static_cast<std::size_t>(scan.attributes.integer("carried") + scan.attributes.integer("scanned"));
  const Arrays captures = part(inputs, changing);
  const auto panels = pack_weights(body, joined(Arrays(changing), captures), backend.panel_columns());
  if (panels.empty()) return apply_as_it_is(scan, inputs);

  const Closure step = trace(part(body.input_types(), 0, changing), [&](const Arrays& own) {
    return replay(body, joined(own, captures), [&](const Node& node, const Arrays& operands) {
      if (!is_thin_product(body, node, backend.panel_columns()) || !panels.contains(node.inputs[1]))
        return apply_as_it_is(node, operands);
      return Arrays{multiply_panels(operands[0], panels.at(node.inputs[1]), operands[1].shape(1))};
    });
  });
  return apply_op(find_op(scan.op), scan.attributes.with("body", step.graph),
                  joined(part(inputs, 0, changing), step.captures));
}

}  // namespace

GraphPtr with_packed_loop_weights(const Graph& graph, const Backend& backend) {
  if (backend.panel_columns() == 0 || std::ranges::none_of(graph.nodes(), is_long_scan)) return nullptr;
  return rewrite(graph, [&](const Node& node, const Arrays& inputs) {
    return is_long_scan(node) ? scan_with_panels(node, inputs, backend) : apply_as_it_is(node, inputs);
  });
}

}  // namespace shoal::detail
