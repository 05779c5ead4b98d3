#include "transform/pmap_op.h"

#include <algorithm>
#include <memory>
#include <sstream>

#include "base/numeric.h"
#include "ops/named_axes.h"
#include "ops/rules.h"
#include "ops/trace.h"
#include "runtime/pointer_table.h"
#include "transform/batching.h"
#include "transform/invocation.h"
#include "transform/linearize.h"
#include "transform/mesh.h"

namespace shoal::detail {
namespace {

std::vector<Device> named_devices(const std::string& names) {
  std::vector<Device> found;
  std::istringstream list(names);
  for (std::string name; std::getline(list, name, ',');) found.push_back(find_device(name));
  return found;
}

/// On the host, each rank has a part of the scratch memory: its arena, and room for the outputs that only
/// repeat another rank's. Elsewhere the ranks work on copies in their own memory.
class PmapKernel final : public Kernel {
 public:
  PmapKernel(const KernelSpec& spec, const Backend& backend)
      : form_(spec.attributes),
        mesh_(*form_.body, form_.axis, named_devices(form_.devices), {}),
        shares_memory_(backend.uses_host_memory() && mesh_.device(0).is_host()) {
    if (!shares_memory_) return;
    rank_bytes_ = mesh_.program().arena_bytes;
    for (const Type& output : mesh_.program().outputs) {
      spare_offsets_.push_back(rank_bytes_);
      if (mesh_.ranks_per_instance() > 1) rank_bytes_ += round_up(output.bytes(), kAlignment);
    }
  }

  void run(const KernelCall& call) const override {
    call.context.device->finish(call.context.wait);
    shares_memory_ ? run_in_place(call) : run_on_copies(call);
  }

  [[nodiscard]] std::size_t scratch_bytes() const override { return mesh_.ranks() * rank_bytes_; }
  [[nodiscard]] bool needs_host() const override { return true; }
  [[nodiscard]] std::string details() const override { return to_string(mesh_.program()); }

 private:
  [[nodiscard]] const std::byte* input_of(const KernelCall& call, std::size_t index, int rank) const {
    const std::size_t row = index < form_.mapped ? rank / mesh_.ranks_per_instance() : 0;
    return call.inputs[index] + row * mesh_.program().inputs[index].bytes();
  }

  /// Null for a rank that repeats another.
  [[nodiscard]] std::byte* output_of(const KernelCall& call, std::size_t index, int rank) const {
    if (rank % mesh_.ranks_per_instance() != 0) return nullptr;
    return call.outputs[index] + rank / mesh_.ranks_per_instance() * mesh_.program().outputs[index].bytes();
  }

  void run_in_place(const KernelCall& call) const {
    const Program& program = mesh_.program();
    mesh_.launch(call.context.wait, [&](int rank, const RunContext& context) {
      std::byte* own = call.scratch + rank * rank_bytes_;
      PointerTable table;
      const auto [reads, writes] = table.sized(program.inputs.size(), program.outputs.size());
      for (std::size_t i = 0; i < reads.size(); ++i) reads[i] = input_of(call, i, rank);
      for (std::size_t i = 0; i < writes.size(); ++i) {
        std::byte* const output = output_of(call, i, rank);
        writes[i] = output != nullptr ? output : own + spare_offsets_[i];
      }
      program.run(reads, writes, own, context);
    });
  }

  void run_on_copies(const KernelCall& call) const {
    const Program& program = mesh_.program();
    DeviceImpl& outer = *call.context.device;
    std::vector<Invocation> ranks;
    for (int rank = 0; rank < mesh_.ranks(); ++rank) {
      DeviceImpl& device = mesh_.device(rank);
      std::vector<Stored> inputs;
      for (std::size_t i = 0; i < program.inputs.size(); ++i) {
        const std::size_t bytes = program.inputs[i].bytes();
        inputs.push_back({device.allocate(bytes), &device});
        copy_between(outer, input_of(call, i, rank), device, inputs.back().data.get(), bytes);
      }
      ranks.emplace_back(program, std::move(inputs), device);
    }
    mesh_.launch(call.context.wait, [&](int rank, const RunContext& context) {
      ranks[rank].run(context);
      context.device->finish(context.wait);
    });
    for (int rank = 0; rank < mesh_.ranks(); rank += mesh_.ranks_per_instance()) {
      for (std::size_t i = 0; i < program.outputs.size(); ++i) {
        copy_between(mesh_.device(rank), ranks[rank].output(i).data.get(), outer, output_of(call, i, rank),
                     program.outputs[i].bytes());
      }
    }
  }

  PmapForm form_;
  MeshProgram mesh_;
  bool shares_memory_;
  std::size_t rank_bytes_ = 0;
  std::vector<std::size_t> spare_offsets_;
};

Types infer_pmap(const Attributes& attributes, const Types& /*inputs*/) {
  const PmapForm form(attributes);
  Types types = form.body->output_types();
  for (Type& type : types) type = stacked_type(type, form.axis.size);
  return types;
}

Linearization linearize_pmap(const Attributes& attributes, const Arrays& inputs, const Activity& activity) {
  const PmapForm form(attributes);
  const SplitVjp split(*form.body, activity);
  const Arrays results = pmap_arrays(
      form.axis, form.devices, part(inputs, 0, form.mapped),
      [&](const Arrays& rows) { return replay(*split.forward, joined(rows, part(inputs, form.mapped))); });
  const Arrays outputs = part(results, 0, activity.seeded.size());
  const Arrays residuals = split.residuals(inputs, part(results, outputs.size()));
  Mask has_rows;
  for (const std::size_t source : split.sources)
    has_rows.push_back(source < form.mapped || source >= inputs.size());

  return {outputs, [=, seeded = selected(types_of(outputs), activity.seeded)](const Arrays& cotangents) {
            const Arrays seeds = filled(selected(cotangents, activity.seeded), seeded);
            const auto backward = [&](const Arrays& rows) {
              return replay(*split.backward, joined(part(rows, 0, seeds.size()),
                                                    replaced(residuals, has_rows, part(rows, seeds.size()))));
            };
            Arrays terms = scattered(
                pmap_arrays(form.axis, form.devices, joined(seeds, selected(residuals, has_rows)), backward),
                activity.wanted);
            for (std::size_t i = form.mapped; i < terms.size(); ++i)
              terms[i] = terms[i].defined() ? sum(terms[i], 0) : Array();
            return terms;
          }};
}

Batched batch_pmap(const Batching& call) {
  const PmapForm form(call.attributes);
  // Inside the pmap, its own axis hides a vmap's of the same name.
  const MapAxis axis{call.axis.name == form.axis.name ? "" : call.axis.name, call.axis.size};
  Mask mapped;
  const Arrays outputs =
      pmap_arrays(form.axis, form.devices, swap_leading(part(call.inputs, 0, form.mapped), call.mapped),
                  [&](const Arrays& rows) {
                    const Batched result =
                        batch(*form.body, {joined(rows, part(call.inputs, form.mapped)), call.mapped}, axis);
                    mapped = result.mapped;
                    return result.values;
                  });
  return {swap_leading(outputs, mapped), mapped};
}

const Op& kPmap = define_op({
    .name = std::string(kPmapOp),
    .infer = infer_pmap,
    .linearize = linearize_pmap,
    .batch = batch_pmap,
    .kernel = [](const KernelSpec& spec,
                 const Backend& backend) { return std::make_unique<PmapKernel>(spec, backend); },
});

}  // namespace

PmapForm::PmapForm(const Attributes& attributes)
    : axis{attributes.text("name"), attributes.integer("size")},
      devices(attributes.text("devices")),
      mapped(attributes.integer("mapped")),
      body(attributes.graph("body")) {}

Arrays pmap_arrays(const MapAxis& axis, const std::string& devices, const Arrays& mapped,
                   FunctionRef<Arrays(const Arrays&)> body) {
  const Closure closure = [&] {
    const AxisBinding binding(axis);
    return trace(row_types(mapped), body);
  }();
  const Attributes attributes{{"name", axis.name},
                              {"size", axis.size},
                              {"devices", devices},
                              {"mapped", std::ssize(mapped)},
                              {"body", closure.graph}};
  return apply_op(kPmap, attributes, joined(mapped, closure.captures));
}

}  // namespace shoal::detail
