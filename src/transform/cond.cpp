#include <algorithm>
#include <array>
#include <memory>

#include "compile/compile.h"
#include "ops/promotion.h"
#include "ops/rules.h"
#include "shoal/control_flow.h"
#include "transform/batching.h"
#include "transform/linearize.h"
#include "transform/tree_trace.h"

namespace shoal::detail {
namespace {

// The op's inputs are the predicate, then the captures that both branches take.
constexpr std::array kBranches{"if_false", "if_true"};

/// `branch(0)` if the predicate is false, and `branch(1)` if it is true.
Arrays choose(const Array& predicate, FunctionRef<Arrays(std::size_t)> branch);

const Graph& branch_of(const Attributes& attributes, std::size_t side) {
  return *attributes.graph(kBranches.at(side));
}

class CondKernel final : public Kernel {
 public:
  CondKernel(const KernelSpec& spec, const Backend& backend)
      : programs_{compile(branch_of(spec.attributes, 0), backend),
                  compile(branch_of(spec.attributes, 1), backend)} {}

  void run(const KernelCall& call) const override {
    std::byte holds{};
    call.context.device->read(call.inputs[0], {&holds, 1});
    programs_.at(static_cast<std::size_t>(holds))
        .run(call.inputs.subspan(1), call.outputs, call.scratch, call.context);
  }

  [[nodiscard]] std::size_t scratch_bytes() const override {
    return std::max(programs_[0].arena_bytes, programs_[1].arena_bytes);
  }
  [[nodiscard]] bool needs_host() const override { return true; }
  [[nodiscard]] std::string details() const override {
    return "if true: " + to_string(programs_[1]) + "if false: " + to_string(programs_[0]);
  }

 private:
  std::array<Program, 2> programs_;
};

/// The forward pass has room for the saved values of both branches, and fills the other's with zeros.
Linearization linearize_cond(const Attributes& attributes, const Arrays& inputs, const Activity& activity) {
  const Arrays operands = part(inputs, 1);
  const Activity own{part(activity.wanted, 1), activity.seeded};
  const std::array splits{SplitVjp(branch_of(attributes, 0), own), SplitVjp(branch_of(attributes, 1), own)};
  const std::size_t outputs = activity.seeded.size();
  const std::array saved{part(splits[0].forward->output_types(), outputs),
                         part(splits[1].forward->output_types(), outputs)};

  const Arrays results = choose(inputs[0], [&](std::size_t side) {
    const Arrays values = replay(*splits.at(side).forward, operands);
    const Arrays blanks = filled(Arrays(saved.at(1 - side).size()), saved.at(1 - side));
    return side == 0 ? joined(values, blanks)
                     : joined(joined(part(values, 0, outputs), blanks), part(values, outputs));
  });
  const std::array residuals{splits[0].residuals(operands, part(results, outputs)),
                             splits[1].residuals(operands, part(results, outputs + saved[0].size()))};
  const Types seeded = selected(types_of(part(results, 0, outputs)), activity.seeded);
  return {part(results, 0, outputs), [=, predicate = inputs[0]](const Arrays& cotangents) {
            const Arrays seeds = filled(selected(cotangents, activity.seeded), seeded);
            return scattered(choose(predicate,
                                    [&](std::size_t side) {
                                      return replay(*splits.at(side).backward,
                                                    joined(seeds, residuals.at(side)));
                                    }),
                             activity.wanted);
          }};
}

Batched batch_cond(const Batching& call) {
  const Batched operands{part(call.inputs, 1), part(call.mapped, 1)};
  const auto run = [&](std::size_t side) {
    return batch(branch_of(call.attributes, side), operands, call.axis);
  };
  if (!call.mapped[0]) {
    const Mask mapped = either(mapped_outputs(branch_of(call.attributes, 0), operands.mapped, call.axis),
                               mapped_outputs(branch_of(call.attributes, 1), operands.mapped, call.axis));
    return {choose(call.inputs[0], [&](std::size_t side) { return spread_to(run(side), mapped, call.axis); }),
            mapped};
  }
  // An instance gets no gradient from the branch that it did not take, where the derivative may be NaN.
  const auto run_for_takers = [&](std::size_t side) {
    Batched guarded = operands;
    for (std::size_t i = 0; i < guarded.values.size(); ++i) {
      if (!is_floating(guarded.values[i].dtype())) continue;
      const Array x = call.spread(i + 1);
      const Array taken = reshape(call.inputs[0], joined({call.axis.size}, Shape(x.ndim() - 1, 1)));
      guarded.values[i] = side == 1 ? where(taken, x, stop_gradient(x)) : where(taken, stop_gradient(x), x);
      guarded.mapped[i] = true;
    }
    return spread_all(batch(branch_of(call.attributes, side), guarded, call.axis), call.axis);
  };
  Arrays outputs = run_for_takers(1);
  const Arrays otherwise = run_for_takers(0);
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    outputs[i] = where(reshape(call.inputs[0], joined({call.axis.size}, Shape(outputs[i].ndim() - 1, 1))),
                       outputs[i], otherwise[i]);
  }
  return all_mapped(outputs);
}

const Op& kCond = define_op({
    .name = "cond",
    .infer = [](const Attributes& attributes,
                const Types& /*inputs*/) { return branch_of(attributes, 1).output_types(); },
    .accepts =
        [](const Attributes& attributes, const Types& inputs) {
          const auto fits = [&](const Graph& branch) {
            return all_match(inputs, joined({{DType::boolean}}, branch.input_types())) &&
                   all_match(branch.output_types(), branch_of(attributes, 1).output_types());
          };
          return fits(branch_of(attributes, 0)) && fits(branch_of(attributes, 1));
        },
    .linearize = linearize_cond,
    .batch = batch_cond,
    .kernel = [](const KernelSpec& spec,
                 const Backend& backend) { return std::make_unique<CondKernel>(spec, backend); },
});

/// The types that both branches can give, where a weak result yields to the other.
Types agreed_types(const Types& if_false, const Types& if_true) {
  Types agreed;
  for (std::size_t i = 0; i < if_true.size(); ++i) {
    const Type& type =
        agreed.emplace_back(with_shape(common_type({if_false[i], if_true[i]}), if_true[i].shape));
    const auto fits = [&](const Type& own) {
      return own.shape == type.shape && (own.weak || own.dtype == type.dtype);
    };
    if (!fits(if_false[i]) || !fits(if_true[i])) {
      fail(
          "cond: leaf {} of the result is {} if true, but {} if false. Give both branches the same dtypes "
          "and shapes.",
          i, to_string(if_true[i]), to_string(if_false[i]));
    }
  }
  return agreed;
}

Arrays choose(const Array& predicate, FunctionRef<Arrays(std::size_t)> branch) {
  std::vector<Closure> closures;
  for (std::size_t side = 0; side < kBranches.size(); ++side)
    closures.push_back(trace({}, [&](const Arrays& /*inputs*/) { return branch(side); }));
  const Types types = agreed_types(closures[0].graph->output_types(), closures[1].graph->output_types());
  for (Closure& closure : closures) {
    if (closure.graph->output_types() == types) continue;
    closure = trace({}, [&](const Arrays& /*inputs*/) {
      return convert(replay(*closure.graph, closure.captures), types);
    });
  }
  const Arrays captures = share_captures(closures);
  return apply_op(kCond, {{kBranches[1], closures[1].graph}, {kBranches[0], closures[0].graph}},
                  joined({predicate}, captures));
}

}  // namespace

FlatResult cond(const Array& predicate, const Arrays& operands, const TreeFunction& if_true,
                const TreeFunction& if_false) {
  if (predicate.ndim() != 0) {
    fail("cond: the predicate is {}, but has to be a scalar. Reduce it with any or all, or use where.",
         to_string(type_of(predicate)));
  }
  FlatResult result;
  result.leaves = choose(astype(predicate, DType::boolean), [&](std::size_t side) {
    return keeping_skeleton(side == 1 ? if_true : if_false, result.skeleton)(operands);
  });
  return result;
}

}  // namespace shoal::detail
