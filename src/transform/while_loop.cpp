#include <algorithm>
#include <memory>
#include <utility>

#include "base/numeric.h"
#include "compile/compile.h"
#include "ops/rules.h"
#include "runtime/pointer_table.h"
#include "shoal/control_flow.h"
#include "transform/batching.h"
#include "transform/scan.h"

namespace shoal::detail {
namespace {

// The op's inputs, and those of both its graphs, are the carry and then the captures.

/// The carry alternates between the outputs and a spare in scratch memory.
class WhileKernel final : public Kernel {
 public:
  WhileKernel(const KernelSpec& spec, const Backend& backend)
      : condition_(compile(*spec.attributes.graph("condition"), backend)),
        body_(compile(*spec.attributes.graph("body"), backend)) {
    for (const Type& type : body_.outputs) {
      spare_offsets_.push_back(arena_offset_);
      arena_offset_ += round_up(type.bytes(), kAlignment);
    }
  }

  void run(const KernelCall& call) const override {
    PointerTable table;
    const auto [reads, writes] = table.sized(body_.inputs.size(), body_.outputs.size());
    std::byte* const verdict = call.scratch;
    DeviceImpl& device = *call.context.device;
    std::ranges::copy(call.inputs, reads.begin());
    for (bool to_outputs = true;; to_outputs = !to_outputs) {
      condition_.run(reads, {&verdict, 1}, call.scratch + arena_offset_, call.context);
      std::byte holds{};
      device.read(verdict, {&holds, 1});
      if (holds == std::byte{0}) break;
      for (std::size_t i = 0; i < writes.size(); ++i)
        writes[i] = to_outputs ? call.outputs[i] : call.scratch + spare_offsets_[i];
      body_.run(reads, writes, call.scratch + arena_offset_, call.context);
      std::ranges::copy(writes, reads.begin());
    }
    for (std::size_t i = 0; i < writes.size(); ++i) {
      if (reads[i] != call.outputs[i]) device.copy(reads[i], call.outputs[i], body_.outputs[i].bytes());
    }
  }

  [[nodiscard]] std::size_t scratch_bytes() const override {
    return arena_offset_ + std::max(condition_.arena_bytes, body_.arena_bytes);
  }
  [[nodiscard]] bool needs_host() const override { return true; }
  [[nodiscard]] std::string details() const override {
    return "condition: " + to_string(condition_) + "body: " + to_string(body_);
  }

 private:
  Program condition_, body_;
  /// The condition's result comes first.
  std::size_t arena_offset_ = kAlignment;
  std::vector<std::size_t> spare_offsets_;
};

/// Where the condition is mapped, the loop runs until the last instance is done, and the others stand still.
Batched batch_while(const Batching& call) {
  const Graph& condition = *call.attributes.graph("condition");
  const Graph& body = *call.attributes.graph("body");
  const std::size_t carried = body.outputs().size();
  Mask carry = part(call.mapped, 0, carried);
  const auto all_flags = [&] { return joined(carry, part(call.mapped, carried)); };
  for (Mask before; before != carry;)
    before = std::exchange(carry, either(carry, mapped_outputs(body, all_flags(), call.axis)));
  const bool diverges = mapped_outputs(condition, all_flags(), call.axis).front();
  if (diverges) carry = Mask(carried, true);

  const auto run = [&](const Graph& graph, const Arrays& own) {
    return batch(graph, {joined(own, part(call.inputs, carried)), all_flags()}, call.axis);
  };
  const auto holds = [&](const Arrays& own) { return Arrays{any(run(condition, own).values.front())}; };
  const auto step = [&](const Arrays& own) {
    Arrays next = spread_to(run(body, own), carry, call.axis);
    if (!diverges) return next;
    const Array active = run(condition, own).values.front();
    for (std::size_t i = 0; i < carried; ++i)
      next[i] =
          where(reshape(active, joined({call.axis.size}, Shape(own[i].ndim() - 1, 1))), next[i], own[i]);
    return next;
  };
  const Arrays initial = spread_to({part(call.inputs, 0, carried), call.mapped}, carry, call.axis);
  return {while_loop(holds, step, initial), carry};
}

bool fits_graphs(const Attributes& attributes, const Types& inputs) {
  const Graph& condition = *attributes.graph("condition");
  const Graph& body = *attributes.graph("body");
  return all_match(inputs, condition.input_types()) && all_match(inputs, body.input_types()) &&
         all_match(condition.output_types(), {{DType::boolean}}) && body.outputs().size() <= inputs.size() &&
         all_match(part(inputs, 0, body.outputs().size()), body.output_types());
}

const Op& kWhile = define_op({
    .name = "while_loop",
    .infer = [](const Attributes& attributes,
                const Types& /*inputs*/) { return attributes.graph("body")->output_types(); },
    .accepts = fits_graphs,
    .vjp = [](const Backward& /*backward*/) -> Arrays {
      fail(
          "grad: while_loop has no gradient, since its number of steps is not known in advance. Use scan, or "
          "put stop_gradient around it.");
    },
    .batch = batch_while,
    .kernel = [](const KernelSpec& spec,
                 const Backend& backend) { return std::make_unique<WhileKernel>(spec, backend); },
});

}  // namespace

Arrays while_loop(const FlatFunction& condition, const FlatFunction& body, Arrays carry) {
  std::vector<Closure> closures{trace_loop_body("while_loop", carry, {}, body)};
  closures.push_back(trace(types_of(carry), [&](const Arrays& inputs) {
    const Arrays verdict = condition(inputs);
    if (verdict.size() != 1 || verdict.front().ndim() != 0) {
      fail("while_loop: the condition is ({}), but has to be one scalar. Reduce it with any or all.",
           to_string(types_of(verdict)));
    }
    return Arrays{astype(verdict.front(), DType::boolean)};
  }));
  const Arrays captures = share_captures(closures);
  return apply_op(kWhile, {{"condition", closures[1].graph}, {"body", closures[0].graph}},
                  joined(std::move(carry), captures));
}

}  // namespace shoal::detail
