#include "transform/pmap_op.h"

#include <algorithm>
#include <memory>
#include <sstream>

#include "base/numeric.h"
#include "ops/named_axes.h"
#include "ops/rules.h"
#include "ops/trace.h"
#include "transform/batching.h"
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

/// Each rank has a part of the scratch memory: its operand pointers, its arena, and room for the outputs
/// that only repeat another rank's.
class PmapKernel final : public Kernel {
 public:
  explicit PmapKernel(const KernelSpec& spec)
      : form_(spec.attributes), mesh_(*form_.body, form_.axis, named_devices(form_.devices), {}) {
    const Program& program = mesh_.program();
    arena_offset_ =
        round_up((program.inputs.size() + program.outputs.size()) * sizeof(std::byte*), kAlignment);
    rank_bytes_ = arena_offset_ + program.arena_bytes;
    for (const Type& output : program.outputs) {
      spare_offsets_.push_back(rank_bytes_);
      if (mesh_.ranks_per_instance() > 1) rank_bytes_ += round_up(output.bytes(), kAlignment);
    }
  }

  void run(const KernelCall& call) const override {
    const Program& program = mesh_.program();
    mesh_.launch(call.context.wait, [&](int rank, const RunContext& context) {
      std::byte* own = call.scratch + rank * rank_bytes_;
      const std::span reads(reinterpret_cast<const std::byte**>(own), program.inputs.size());
      const std::span writes(reinterpret_cast<std::byte**>(own) + reads.size(), program.outputs.size());
      const int instance = rank / mesh_.ranks_per_instance();
      const bool repeats = rank % mesh_.ranks_per_instance() != 0;
      for (std::size_t i = 0; i < reads.size(); ++i)
        reads[i] = call.inputs[i] + (i < form_.mapped ? instance * program.inputs[i].bytes() : 0);
      for (std::size_t i = 0; i < writes.size(); ++i)
        writes[i] =
            repeats ? own + spare_offsets_[i] : call.outputs[i] + instance * program.outputs[i].bytes();
      program.run(reads, writes, own + arena_offset_, context);
    });
  }

  [[nodiscard]] std::size_t scratch_bytes() const override { return mesh_.ranks() * rank_bytes_; }
  [[nodiscard]] std::string details() const override { return to_string(mesh_.program()); }

 private:
  PmapForm form_;
  MeshProgram mesh_;
  std::size_t arena_offset_ = 0;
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
                 const Backend& /*backend*/) { return std::make_unique<PmapKernel>(spec); },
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
