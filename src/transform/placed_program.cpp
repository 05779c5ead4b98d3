#include "transform/placed_program.h"

#include <algorithm>
#include <atomic>

#include "base/fail.h"
#include "base/log.h"
#include "base/text.h"
#include "compile/compile.h"
#include "compile/placer.h"
#include "ops/device_scope.h"
#include "ops/trace.h"
#include "transform/invocation.h"

namespace shoal::detail {
namespace {

bool is_on(const Node& node, const Device& device) {
  return DeviceName::parse(node.annotation.device).matches(device_name_of(device));
}

class LocalDirectory final : public DeviceDirectory {
 public:
  explicit LocalDirectory(const std::vector<Device>& devices) {
    for (const Device& device : devices) names_.push_back(device_name_of(device));
  }

  std::vector<DeviceName> find(const DeviceName& pin, bool /*all*/) override {
    std::vector<DeviceName> found = names_;
    std::erase_if(found, [&](const DeviceName& name) {
      return !pin.matches(DeviceName{"localhost", 0, 0}.merged(name));
    });
    return found;
  }
  std::string choices() override { return join(names_, std::mem_fn(&DeviceName::text)); }

 private:
  std::vector<DeviceName> names_;
};

}  // namespace

PlacedProgram::PlacedProgram(Flow flow, const std::vector<Device>& devices, const PlacementOptions& options,
                             const std::function<HostPace(const Node&)>& pace_of)
    : flow_(std::move(flow)), reads_(flow_.graph.value_count()) {
  const PauseTracing paused;
  const DeviceScope unpinned{PlacementFunction()};
  for (Region& region : cut_into_regions(flow_)) parts_.push_back({std::move(region)});
  add_sites(devices, options);
  std::vector<std::optional<Dataflow::Job>> makers(reads_.size());
  for (Part& part : parts_) {
    const Node& root = graph().nodes()[part.region.root];
    const HostPace pace = is_host_op(root) ? pace_of(root) : HostPace();
    Dataflow::Lane lane = pace.blocks ? Dataflow::kBlocking : Dataflow::kInstant;
    if (root.op == kConstantOp) {
      part.constant = constant_of(root);
    } else if (!is_host_op(root)) {
      part.program = compile(part.region.body, sites_[part.site].device.impl().backend());
      if (part.region.heavy) lane = sites_[part.site].lane;
    }
    std::vector<Dataflow::Job> before;
    for (const ValueIds* values : {&part.region.reads, &part.region.after}) {
      for (const ValueId value : *values) {
        if (makers[value]) before.push_back(*makers[value]);
      }
    }
    for (const ValueId value : part.region.reads) ++reads_[value];
    part.awaits = !pace.awaited.empty();
    const Dataflow::Job job = dataflow_.add_job(lane, before, pace.awaited);
    for (const ValueId output : root.outputs) makers[output] = job;
  }
  for (const ValueId output : graph().outputs()) ++reads_[output];
}

void PlacedProgram::add_sites(const std::vector<Device>& devices, const PlacementOptions& options) {
  std::vector<std::vector<Device>> groups;
  for (Part& part : parts_) {
    const Node& root = graph().nodes()[part.region.root];
    if (is_host_op(root) || root.op == kConstantOp) continue;
    const auto device = std::ranges::find_if(devices, [&](const Device& own) { return is_on(root, own); });
    if (device == devices.end())
      fail("{} is placed on {}, which this task does not have.", root.op, root.annotation.device);
    part.site = std::ranges::find(groups, std::vector{*device}) - groups.begin();
    if (part.site == groups.size()) groups.push_back({*device});
  }
  std::size_t lent = 0;
  for (const Device& device : devices) {
    const bool used = std::ranges::any_of(groups, [&](const auto& group) { return group.front() == device; });
    if (!used && !groups.empty()) groups[lent++ % groups.size()].push_back(device);
  }
  for (const std::vector<Device>& group : groups) {
    const Team all = team_of(group);
    sites_.push_back(
        {group.front(), options.intra_op_threads > 0 ? all.first(options.intra_op_threads) : all,
         dataflow_.add_lane(options.inter_op_threads > 0 ? options.inter_op_threads : all.size())});
  }
}

Operands PlacedProgram::compute(const Part& part, const Operands& inputs, const WaitLimit& limit) const {
  if (!part.program) return {part.constant};
  Arrays arrays;
  for (const std::any& input : inputs) arrays.push_back(std::any_cast<const Array&>(input));
  const Site& site = sites_[part.site];
  const Arrays results = run_program(*part.program, arrays, {}, site.device.impl(),
                                     {site.team, limit, nullptr, site.device.name()});
  return Operands(results.begin(), results.end());
}

Operands PlacedProgram::run(Operands inputs, const WaitLimit& limit, Host* host) const {
  const PauseTracing paused;
  Operands values(reads_.size());
  std::vector<std::atomic<int>> reads_left(reads_.begin(), reads_.end());
  const auto write = [&](const ValueIds& ids, Operands results) {
    for (std::size_t i = 0; i < ids.size(); ++i) {
      if (reads_[ids[i]] > 0) values[ids[i]] = std::move(results[i]);
    }
  };
  const auto read = [&](const ValueIds& ids) {
    Operands operands;
    for (const ValueId id : ids) {
      operands.push_back(values[id]);
      if (--reads_left[id] == 0) values[id].reset();
    }
    return operands;
  };
  const auto work = [&](Dataflow::Job job, const WaitLimit& wait) {
    const Part& part = parts_[job];
    const Node& root = graph().nodes()[part.region.root];
    const Operands operands = read(part.region.reads);
    write(root.outputs,
          is_host_op(root) ? host->run(graph(), root, operands, wait) : compute(part, operands, wait));
  };
  write(graph().inputs(), std::move(inputs));
  dataflow_.run(limit, work, [&](const Dataflow::Release& release) {
    for (Dataflow::Job job = 0; job < parts_.size(); ++job) {
      if (parts_[job].awaits)
        host->on_arrival(graph().nodes()[parts_[job].region.root], [release, job] { release(job); });
    }
  });
  return read(graph().outputs());
}

std::string PlacedProgram::text() const {
  std::string text;
  for (const Part& part : parts_) {
    if (part.program)
      text += fmt::format("on {}: {}", sites_[part.site].device.name(), to_string(*part.program));
  }
  return text;
}

PlacedProgram place_on(const Graph& graph, const std::vector<Device>& devices,
                       const PlacementOptions& options, const WaitLimit& limit) {
  check_placement(options);
  const Flow pinned(graph);
  ValueIds wanted = graph.outputs();
  for (const Node& node : graph.nodes()) {
    if (!has_effects(node)) continue;
    if (node.outputs.empty()) fail("jit: {} has no result, so it cannot be placed. Give it one.", node.op);
    wanted.push_back(node.outputs.front());
  }
  const std::vector<bool> needed = needed_nodes(pinned, wanted, {});
  Placements placements(needed.size());
  LocalDirectory directory(devices);
  for (const std::string& line : place(pinned, needed, options, directory, placements, limit))
    log_or_default({})(line);

  Flow placed;
  ValueIds renamed(graph.value_count());
  const auto rename = [&](ValueIds values) {
    for (ValueId& value : values) value = renamed[value];
    return values;
  };
  for (const ValueId input : graph.inputs()) renamed[input] = placed.graph.add_input(graph.type(input));
  ValueIds last_effect;
  for (std::size_t index = 0; index < needed.size(); ++index) {
    if (!needed[index]) continue;
    const Node& node = graph.nodes()[index];
    const ValueIds outputs =
        placed.add_node({node.op,
                         node.attributes,
                         rename(node.inputs),
                         {},
                         {placements[index]->text(), node.annotation.scope}},
                        graph.types(node.outputs), has_effects(node) ? last_effect : ValueIds());
    if (has_effects(node)) last_effect = outputs;
    for (std::size_t i = 0; i < outputs.size(); ++i) renamed[node.outputs[i]] = outputs[i];
  }
  placed.graph.set_outputs(rename(graph.outputs()));
  return {std::move(placed), devices, options};
}

}  // namespace shoal::detail
