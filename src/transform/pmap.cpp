#include "base/text.h"
#include "ops/named_axes.h"
#include "ops/rules.h"
#include "shoal/maps.h"
#include "transform/invocation.h"
#include "transform/mapping.h"
#include "transform/mesh.h"
#include "transform/pmap_op.h"
#include "transform/signature_cache.h"
#include "transform/tree_trace.h"

namespace shoal::detail {
namespace {

void check_size(const Mapping& mapping, const FlatArguments& arguments, std::int64_t devices) {
  if (mapping.size == 0) fail("pmap: the mapped axis is empty. Give it at least one row, or use vmap.");
  if (mapping.size <= devices) return;
  if (!mapping.first)
    fail("pmap: axis_size is {}, but there are {} devices. Make it smaller, or use vmap.", mapping.size,
         devices);
  std::string remedy = fmt::format("Set SHOAL_CPU_DEVICES={}", mapping.size);
  if (mapping.size % devices == 0) {
    Shape shape = arguments.leaves[*mapping.first].shape();
    const int axis = mapping.axes[*mapping.first].value_or(0);
    shape[axis] /= devices;
    shape.insert(shape.begin() + axis, devices);
    remedy = fmt::format("Reshape it to {}", to_string(shape));
  }
  fail("pmap: argument {} has {} rows on its mapped axis, but there are {} devices. {}, or use vmap.",
       argument_of(arguments.counts, *mapping.first), mapping.size, devices, remedy);
}

/// Adds each rank's part of `x` to its inputs. CPU devices of one process read each other's memory.
void deal(const Array& x, MappedAxis axis, int ranks_per_instance, std::vector<std::vector<Stored>>& inputs) {
  const auto* sharded = held_as<Sharded>(x);
  if (sharded != nullptr && sharded->axis == axis) {
    for (std::size_t rank = 0; rank < inputs.size(); ++rank)
      inputs[rank].push_back(sharded->shards[rank / ranks_per_instance]);
    return;
  }
  const Stored whole = resident(axis ? moveaxis(x, *axis, 0) : x);
  const std::size_t row_bytes = axis ? x.nbytes() / x.shape(*axis) : 0;
  for (std::size_t rank = 0; rank < inputs.size(); ++rank)
    inputs[rank].push_back(advanced(whole, rank / ranks_per_instance * row_bytes));
}

}  // namespace

struct Pmap::State {
  struct Compiled {
    MeshProgram mesh;
    std::any skeleton;
    Mask donated;
    std::vector<MappedAxis> in_axes, out_axes;
  };

  [[nodiscard]] Mapping checked_mapping(const FlatArguments& arguments,
                                        const std::vector<Device>& available) const {
    Mapping mapping("pmap", arguments, options.in_axes, options.axis_size);
    check_size(mapping, arguments, std::ssize(available));
    return mapping;
  }

  /// The processes that the axis spans. Null if it stays in this one.
  [[nodiscard]] std::shared_ptr<ProcessGroup> processes() const {
    return options.devices.empty() && !TracingForDevice::is_active() ? group_of_several() : nullptr;
  }

  const Compiled& compiled(const FlatArguments& arguments, const TreeFunction& function,
                           const ProcessGroup* group) {
    if (group == nullptr) return compiled(arguments, function, 1);
    FlatArguments signature = arguments;
    signature.structure += fmt::format(" in {} processes", group->size());
    return compiled(signature, function, group->size());
  }

  const Compiled& compiled(const FlatArguments& arguments, const TreeFunction& function, int process_count) {
    return cache.get(arguments, [&] {
      const PauseTracing paused;
      const TracingForDevice for_device;
      const std::vector<Device> available = alike_devices("pmap", options.devices);
      const Mapping mapping = checked_mapping(arguments, available);
      const MapAxis axis{options.axis_name, mapping.size};
      const AxisBinding binding({axis.name, axis.size * process_count});
      const Mask donated = donated_leaves("pmap", arguments, options.donate_argnums);
      std::any skeleton;
      const GraphPtr body =
          trace(mapping.instance_types(arguments.leaves), keeping_skeleton(function, skeleton)).graph;
      return Compiled{MeshProgram(*body, axis, available, donated), std::move(skeleton), donated,
                      mapping.axes, resolve_out_axes("pmap", options.out_axes, body->output_types())};
    });
  }

  [[nodiscard]] FlatResult record(const FlatArguments& arguments, const TreeFunction& function) const {
    if (processes()) {
      fail(
          "pmap: it spans {} processes, so it cannot be inside another transform. Move grad or jit inside "
          "it, "
          "or keep it in this process with `.devices = devices()`.",
          processes()->size());
    }
    const std::vector<Device> available = alike_devices("pmap", options.devices);
    const Mapping mapping = checked_mapping(arguments, available);
    const TracingForDevice for_device;
    const Batched inputs = mapping.moved_to_front(arguments.leaves);
    FlatResult result;
    result.leaves = pmap_arrays(
        {options.axis_name, mapping.size},
        join(
            available, [](const Device& device) { return device.name(); }, ","),
        selected(inputs.values, inputs.mapped), [&](const Arrays& rows) {
          return keeping_skeleton(function, result.skeleton)(replaced(inputs.values, inputs.mapped, rows));
        });
    const std::vector<MappedAxis> out_axes =
        resolve_out_axes("pmap", options.out_axes, row_types(result.leaves));
    for (std::size_t i = 0; i < out_axes.size(); ++i) {
      const MappedAxis axis = out_axes[i];
      result.leaves[i] = axis ? moveaxis(result.leaves[i], 0, *axis) : result.leaves[i][0];
    }
    return result;
  }

  [[nodiscard]] Arrays run(const Compiled& compiled, const Arrays& leaves, ProcessGroup* group) const {
    const MeshProgram& mesh = compiled.mesh;
    std::vector<std::vector<Stored>> inputs(mesh.ranks());
    for (std::vector<Stored>& own : inputs) own.reserve(leaves.size());
    for (std::size_t i = 0; i < leaves.size(); ++i)
      deal(leaves[i], compiled.in_axes[i], mesh.ranks_per_instance(), inputs);
    donate_all(leaves, compiled.donated);

    std::vector<Invocation> ranks;
    ranks.reserve(inputs.size());
    for (int rank = 0; rank < mesh.ranks(); ++rank)
      ranks.emplace_back(mesh.program(), std::move(inputs[rank]), mesh.device(rank));
    mesh.launch(options.wait, [&](int rank, const RunContext& context) { ranks[rank].run(context); }, group);

    Arrays results;
    results.reserve(compiled.out_axes.size());
    for (const MappedAxis axis : compiled.out_axes) {
      const std::size_t output = results.size();
      Type type = mesh.program().outputs[output];
      if (!axis) {
        results.push_back(make_array(std::move(type), ranks.front().output(output)));
        continue;
      }
      Sharded sharded{*axis, {}};
      sharded.shards.reserve(ranks.size());
      for (int rank = 0; rank < mesh.ranks(); rank += mesh.ranks_per_instance())
        sharded.shards.push_back(ranks[rank].output(output));
      type.shape.insert(type.shape.begin() + *axis, std::ssize(sharded.shards));
      results.push_back(make_array(std::move(type), std::move(sharded)));
    }
    return results;
  }

  PmapOptions options;
  SignatureCache<Compiled> cache;
};

Pmap::Pmap(PmapOptions options) : state_(std::make_shared<State>()) { state_->options = std::move(options); }

FlatResult Pmap::operator()(const FlatArguments& arguments, const TreeFunction& function) const {
  if (is_tracing()) return state_->record(arguments, function);
  const std::shared_ptr<ProcessGroup> group = state_->processes();
  const State::Compiled& compiled = state_->compiled(arguments, function, group.get());
  return {state_->run(compiled, arguments.leaves, group.get()), compiled.skeleton};
}

std::vector<std::string> Pmap::compile_reasons() const { return state_->cache.reasons(); }

std::string Pmap::program_text(const FlatArguments& arguments, const TreeFunction& function) const {
  return to_string(state_->compiled(arguments, function, state_->processes().get()).mesh.program());
}

}  // namespace shoal::detail
