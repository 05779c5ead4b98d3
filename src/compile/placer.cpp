#include "compile/placer.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "base/fail.h"
#include "compile/list_placer.h"
#include "ops/trace.h"

namespace shoal::detail {
namespace {

std::string label_of(const Node& node) {
  const Attribute* name = node.attributes.find("name");
  const std::string op = is_host_op(node) ? node.op.substr(kHostPrefix.size()) : node.op;
  return (node.annotation.scope.empty() ? "" : node.annotation.scope + "/") + op +
         (name != nullptr && !node.attributes.text("name").empty()
              ? " \"" + node.attributes.text("name") + '"'
              : "");
}

/// Strings, queues, files and users' kernels are the host's.
bool needs_cpu(const Graph& graph, const Node& node) {
  if (!is_host_op(node)) return node.op.starts_with("custom.");
  const auto is_numeric = [&](ValueId value) { return graph.type(value).kind == Type::Kind::numeric; };
  return node.op != kVariableOp &&
         !(std::ranges::all_of(node.inputs, is_numeric) && std::ranges::all_of(node.outputs, is_numeric));
}

bool is_shared(const Node& node) {
  return is_host_op(node) && node.attributes.find("shared") != nullptr && node.attributes.flag("shared");
}

class Pins {
 public:
  Pins(const PlacementOptions& options, DeviceDirectory& directory)
      : options_(options), directory_(directory) {}

  /// One or more.
  const std::vector<DeviceName>& allowed(const Node& node, const DeviceName& pin, bool cpu_only) {
    std::vector<DeviceName>& found = known_[{pin.text(), cpu_only}];
    if (found.empty()) found = find(pin, cpu_only);
    DeviceName wider = pin;
    const auto widen = [&](auto& field) {
      field = {};
      if (found.empty() && options_.soft) found = find(wider, cpu_only);
    };
    widen(wider.index);
    widen(wider.type);
    wider.replica = {};
    widen(wider.task);
    widen(wider.job);
    if (!found.empty()) return found;
    fail("{} is pinned to {}, but {}. Choose from {}, or turn on soft placement.", label_of(node), pin.text(),
         directory_.find(pin, /*all=*/false).empty() ? "there is no such device"
                                                     : "it has a kernel only for a CPU",
         directory_.choices());
  }

 private:
  std::vector<DeviceName> find(const DeviceName& pin, bool cpu_only) {
    const DeviceName kind{.type = cpu_only ? "CPU" : ""};
    if (!pin.matches(kind)) return {};
    return directory_.find(pin.merged(kind), options_.automatic);
  }

  const PlacementOptions& options_;
  DeviceDirectory& directory_;
  std::map<std::pair<std::string, bool>, std::vector<DeviceName>> known_;
};

/// Pairs of resources that one op uses, such as a reader and its queue. They have to share a task.
std::multimap<std::size_t, std::size_t> partners_in(const Flow& flow,
                                                    const std::vector<std::size_t>& producers) {
  std::multimap<std::size_t, std::size_t> partners;
  for (std::size_t index = 0; index < flow.after.size(); ++index) {
    const std::size_t anchor = anchor_of(flow, producers, index);
    for (const ValueId input : flow.graph.nodes()[index].inputs) {
      if (flow.graph.type(input).kind == Type::Kind::resource && producers[input] != anchor)
        partners.emplace(anchor, producers[input]);
    }
  }
  return partners;
}

}  // namespace

DeviceName task_of(DeviceName device) {
  device.type.clear();
  device.index.reset();
  return device;
}

std::size_t anchor_of(const Flow& flow, const std::vector<std::size_t>& producers, std::size_t node) {
  // A variable that is made beside another has that one's resource as its input.
  for (;; node = producers[flow.graph.nodes()[node].inputs.front()]) {
    const ValueIds& inputs = flow.graph.nodes()[node].inputs;
    if (inputs.empty() || flow.graph.type(inputs.front()).kind != Type::Kind::resource) return node;
  }
}

void check_placement(const PlacementOptions& options) {
  if (options.device_memory < 0 || options.inter_op_threads < 0 || options.intra_op_threads < 0)
    fail("the placement options have a negative memory limit or thread count. Use 0 for the default.");
  if (!(options.bandwidth > 0)) fail("the bandwidth is {}. Give it in bytes per second.", options.bandwidth);
}

std::vector<std::string> place(const Flow& flow, const std::vector<bool>& needed,
                               const PlacementOptions& options, DeviceDirectory& directory,
                               Placements& placements, const WaitLimit& limit) {
  const std::vector<Node>& nodes = flow.graph.nodes();
  const std::vector<std::size_t> producers = producers_in(flow.graph);
  const auto partners = partners_in(flow, producers);
  Pins pins(options, directory);
  std::vector<std::vector<DeviceName>> allowed(nodes.size());
  const auto options_of = [&](std::size_t index, const DeviceName& outer) {
    if (placements[index]) return std::vector{*placements[index]};
    const Node& node = nodes[index];
    DeviceName pin = outer.merged(DeviceName::parse(node.annotation.device));
    if (is_shared(node) && !options.automatic) pin = pin.merged(directory.home_for(pin));
    return pins.allowed(node, pin, needs_cpu(flow.graph, node));
  };
  for (std::size_t index = 0; index < nodes.size(); ++index) {
    if (!needed[index] || anchor_of(flow, producers, index) != index || !allowed[index].empty()) continue;
    for (auto [pair, end] = partners.equal_range(index); pair != end; ++pair) {
      std::vector<DeviceName>& theirs = allowed[pair->second] = options_of(pair->second, {});
      theirs.resize(1);
      const DeviceName task = task_of(theirs.front());
      if (allowed[index].empty()) allowed[index] = {options_of(index, task).front()};
      if (task_of(allowed[index].front()) == task) continue;
      if (!options.soft) {
        fail("{} is on {}, but {} is on {}. Put them on one task, or turn on soft placement.",
             label_of(nodes[index]), allowed[index].front().text(), label_of(nodes[pair->second]),
             theirs.front().text());
      }
      allowed[index] = theirs;
    }
    if (allowed[index].empty()) allowed[index] = options_of(index, {});
  }

  const Placements chosen = choose_devices(flow, needed, allowed, options, limit);
  std::vector<std::string> lines;
  for (std::size_t index = 0; index < nodes.size(); ++index) {
    if (!needed[index] || std::exchange(placements[index], chosen[index]) || !options.log) continue;
    if (nodes[index].op != kConstantOp)
      lines.push_back(fmt::format("%{} {}: {}", nodes[index].outputs.front(), label_of(nodes[index]),
                                  chosen[index]->text()));
  }
  return lines;
}

}  // namespace shoal::detail
