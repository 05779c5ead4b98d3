#include "compile/regions.h"

#include <algorithm>
#include <map>
#include <set>

#include "ops/trace.h"

namespace shoal::detail {
namespace {

/// In floating-point operations, about as long as waking a thread takes.
constexpr double kHeavyWork = 1e6;
constexpr double kWorkPerElement = 10;

double work_of(const Graph& graph, const Node& node) {
  const Op& op = find_op(node.op);
  if (op.view || node.op == kConstantOp) return 0;
  if (op.kernel || !nested_graphs(node.attributes).empty()) return kHeavyWork;
  KernelSpec spec{node.op, node.attributes, {}, graph.types(node.outputs)};
  double elements = 0;
  for (const Type& input : graph.types(node.inputs)) {
    spec.inputs.push_back(Layout::dense(input));
    elements += static_cast<double>(input.size());
  }
  return std::max(op.flops != nullptr ? op.flops(spec) : 0, kWorkPerElement * elements);
}

/// `members` are in reverse order.
Region region_of(const Flow& flow, const std::vector<std::size_t>& members) {
  const Graph& graph = flow.graph;
  Region region{members.front()};
  std::map<ValueId, ValueId> renamed;
  double work = 0;
  for (std::size_t position = members.size(); position-- > 0;) {
    const std::size_t index = members[position];
    Node node = graph.nodes()[index];
    region.after.insert(region.after.end(), flow.after[index].begin(), flow.after[index].end());
    if (is_host_op(node)) {
      region.reads = node.inputs;
      return region;
    }
    work += work_of(graph, node);
    for (ValueId& input : node.inputs) {
      if (!renamed.contains(input)) {
        renamed[input] = region.body.add_input(graph.type(input));
        region.reads.push_back(input);
      }
      input = renamed[input];
    }
    const ValueIds outputs = node.outputs;
    region.body.set_outputs(region.body.add_node(std::move(node), graph.types(outputs)));
    for (std::size_t i = 0; i < outputs.size(); ++i) renamed[outputs[i]] = region.body.outputs()[i];
  }
  region.heavy = work >= kHeavyWork;
  return region;
}

}  // namespace

std::vector<Region> cut_into_regions(const Flow& flow) {
  const std::vector<Node>& nodes = flow.graph.nodes();
  // For each value: the roots of the regions that read it, and whether it has to exist outside them.
  std::vector<std::set<std::size_t>> readers(flow.graph.value_count());
  std::vector<bool> exposed(flow.graph.value_count());
  for (const ValueId output : flow.graph.outputs()) exposed[output] = true;
  std::map<std::size_t, std::vector<std::size_t>> members;

  for (std::size_t index = nodes.size(); index-- > 0;) {
    const Node& node = nodes[index];
    std::set<std::size_t> homes;
    bool is_root = is_host_op(node) || has_effects(node);
    for (const ValueId output : node.outputs) {
      homes.merge(readers[output]);
      is_root = is_root || exposed[output];
    }
    const bool repeats = !is_host_op(node) && (node.op == kConstantOp || find_op(node.op).view);
    if (!repeats) {
      is_root = is_root || homes.size() != 1 ||
                nodes[*homes.begin()].annotation.device != node.annotation.device ||
                (!find_op(node.op).elementwise && work_of(flow.graph, node) >= kHeavyWork);
      if (is_root) homes.clear();
    }
    if (is_root) homes.insert(index);
    for (const std::size_t home : homes) members[home].push_back(index);
    for (const ValueId value : flow.after[index]) exposed[value] = true;
    for (const ValueId input : node.inputs) {
      if (is_host_op(node)) exposed[input] = true;
      if (!is_host_op(node)) readers[input].insert(homes.begin(), homes.end());
    }
  }
  std::vector<Region> regions;
  for (const auto& [root, all] : members) regions.push_back(region_of(flow, all));
  return regions;
}

}  // namespace shoal::detail
