#include "shoal/custom_op.h"

#include <memory>
#include <utility>

#include "ops/rules.h"
#include "runtime/host_kernel.h"

namespace shoal {
namespace detail {
namespace {

using HostFunction = std::function<void(const HostInputs&, const HostOutputs&)>;

class HostKernel final : public Kernel {
 public:
  HostKernel(const HostFunction& function, KernelSpec spec) : function_(function), spec_(std::move(spec)) {}

  void run(const KernelCall& call) const override {
    HostInputs inputs;
    for (const Layout& input : spec_.inputs) {
      inputs.push_back(
          {{input.dtype, input.shape}, {call.inputs[inputs.size()], input.size() * size_of(input.dtype)}});
    }
    HostOutputs outputs;
    for (const Type& output : spec_.outputs)
      outputs.push_back({{output.dtype, output.shape}, {call.outputs[outputs.size()], output.bytes()}});
    function_(inputs, outputs);
  }

 private:
  const HostFunction& function_;
  KernelSpec spec_;
};

Arrays checked_vjp(const CustomOpDefinition& definition, const Backward& b) {
  if (!definition.vjp)
    fail(
        "grad: the op \"{}\" has no gradient. Give its definition a vjp, or put stop_gradient around its "
        "inputs.",
        definition.name);
  Arrays cotangents = definition.vjp(b.inputs, b.outputs, b.cotangents);
  if (cotangents.size() != b.inputs.size()) {
    fail(
        "grad: the vjp of \"{}\" gave {} cotangents for {} inputs. Return one per input, with Array() for "
        "zero.",
        definition.name, cotangents.size(), b.inputs.size());
  }
  return cotangents;
}

Op op_of(const std::shared_ptr<const CustomOpDefinition>& definition) {
  if (definition->name.empty() || !definition->infer || !definition->kernel) {
    fail("CustomOp: the definition \"{}\" is incomplete. Give it a name, an infer and a kernel.",
         definition->name);
  }
  return {
      // The prefix keeps users' names apart from those of the built-in ops, present and future.
      .name = "custom." + definition->name,
      .infer =
          [definition](const Attributes& /*attributes*/, const Types& inputs) {
            std::vector<ArraySpec> specs;
            for (const Type& input : inputs) specs.push_back({input.dtype, input.shape});
            Types outputs;
            for (const ArraySpec& spec : definition->infer(specs))
              outputs.push_back(with_shape({spec.dtype}, spec.shape));
            return outputs;
          },
      .accepts =
          [](const Attributes& /*attributes*/,
             const Types& /*inputs*/) {  // The definition's `infer` checks the inputs.
            return true;
          },
      .vjp = [definition](const Backward& b) { return checked_vjp(*definition, b); },
      .kernel =
          [definition](const KernelSpec& spec, const Backend& backend) {
            return host_kernel(std::make_unique<HostKernel>(definition->kernel, spec), spec, backend);
          },
      .has_effects = definition->has_effects,
  };
}

}  // namespace

void check_element_type(DType actual, DType asked) {
  if (actual != asked)
    fail("values: the array holds {}, but {} was asked for. Check dtypes in the op's infer.", name_of(actual),
         name_of(asked));
}

}  // namespace detail

CustomOp::CustomOp(CustomOpDefinition definition)
    : op_(&detail::define_op(
          detail::op_of(std::make_shared<const CustomOpDefinition>(std::move(definition))))) {}

Arrays CustomOp::operator()(const Arrays& inputs) const { return detail::apply_op(*op_, {}, inputs); }

}  // namespace shoal
