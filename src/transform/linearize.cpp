#include "transform/linearize.h"

#include <algorithm>
#include <memory>
#include <ranges>
#include <utility>

#include "compile/idioms.h"
#include "ops/device_scope.h"
#include "ops/promotion.h"
#include "ops/rules.h"
#include "ops/trace.h"
#include "shoal/jit.h"

namespace shoal::detail {
namespace {

bool any_set(const Mask& mask) { return std::ranges::count(mask, true) > 0; }

Linearization linearize_op(const Op& op, const Attributes& attributes, const Arrays& inputs,
                           const Activity& activity) {
  if (op.linearize) return op.linearize(attributes, inputs, activity);
  if (!op.vjp) {
    const Closure parts =
        trace(types_of(inputs), [&](const Arrays& operands) { return op.decompose(attributes, operands); });
    return linearize(*parts.graph, inputs, activity);
  }
  const Arrays outputs = apply_op(op, attributes, inputs);
  return {outputs, [&op, attributes, inputs, outputs, wanted = activity.wanted](Arrays cotangents) {
            for (std::size_t i = 0; i < outputs.size(); ++i)
              cotangents[i] = or_zeros(cotangents[i], type_of(outputs[i]));
            return op.vjp({attributes, inputs, outputs, cotangents, wanted});
          }};
}

/// What the backward pass needs of a graph, which may be gone by then.
struct Tape {
  struct Entry {
    Node node;
    Types input_types;
    std::function<Arrays(const Arrays&)> pullback;
  };

  [[nodiscard]] Arrays pull_back(const Arrays& seeds) const {
    Arrays cotangents(active.size());
    const auto add = [&](ValueId value, const Array& term) {
      cotangents[value] = cotangents[value].defined() ? cotangents[value] + term : term;
    };
    const auto take = [&](const ValueIds& values) {
      Arrays taken;
      for (const ValueId value : values) taken.push_back(std::exchange(cotangents[value], {}));
      return taken;
    };
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      if (seeds[i].defined() && active[outputs[i]]) add(outputs[i], seeds[i]);
    }
    for (const Entry& entry : entries | std::views::reverse) {
      const Arrays arrived = take(entry.node.outputs);
      if (std::ranges::none_of(arrived, &Array::defined)) continue;
      const NamedScope scope(entry.node.annotation.scope);
      const ExactDevice device(entry.node.annotation.device);
      const Arrays terms = entry.pullback(arrived);
      for (std::size_t i = 0; i < entry.node.inputs.size(); ++i) {
        if (terms[i].defined() && active[entry.node.inputs[i]])
          add(entry.node.inputs[i], conformed(entry, i, terms[i]));
      }
    }
    return take(inputs);
  }

  static Array conformed(const Entry& entry, std::size_t input, const Array& cotangent) {
    const Type& type = entry.input_types[input];
    if (cotangent.shape() != type.shape) {
      fail(
          "grad: the gradient rule of {} gave {} for input {}, which is {}. Return a cotangent of the "
          "input's shape.",
          entry.node.op, to_string(type_of(cotangent)), input, to_string(type));
    }
    return cotangent.dtype() == type.dtype ? cotangent : astype(cotangent, type.dtype);
  }

  ValueIds inputs, outputs;
  Mask active;
  std::vector<Entry> entries{};
};

}  // namespace

Mask active_values(const Graph& graph, const Activity& activity) {
  const auto pass = [&](Mask& reached, const Node& node, const ValueIds& from, const ValueIds& to) {
    if (find_op(node.op).blocks_gradient || !any_set(flags_of(reached, from))) return;
    for (const ValueId value : to) reached[value] = is_floating(graph.type(value).dtype);
  };
  Mask varied(graph.value_count());
  for (const ValueId value : selected(graph.inputs(), activity.wanted)) varied[value] = true;
  for (const Node& node : graph.nodes()) pass(varied, node, node.inputs, node.outputs);

  Mask active(graph.value_count());
  for (const ValueId value : selected(graph.outputs(), activity.seeded)) active[value] = true;
  for (const Node& node : graph.nodes() | std::views::reverse) pass(active, node, node.outputs, node.inputs);
  for (ValueId value = 0; value < active.size(); ++value) active[value] = active[value] && varied[value];
  return active;
}

Linearization linearize(const Graph& graph, const Arrays& inputs, const Activity& activity) {
  const auto tape =
      std::make_shared<Tape>(Tape{graph.inputs(), graph.outputs(), active_values(graph, activity)});
  Arrays outputs = replay(graph, inputs, [&](const Node& node, const Arrays& operands) {
    const Op& op = find_op(node.op);
    const Activity own{flags_of(tape->active, node.inputs), flags_of(tape->active, node.outputs)};
    if (!any_set(own.seeded)) return apply_op(op, node.attributes, operands);
    Linearization linear = linearize_op(op, node.attributes, operands, own);
    tape->entries.push_back({node, types_of(operands), std::move(linear.pullback)});
    return std::move(linear.outputs);
  });
  return {std::move(outputs), [tape](const Arrays& seeds) { return tape->pull_back(seeds); }};
}

Mask floating(const Types& types) {
  Mask mask;
  for (const Type& type : types) mask.push_back(is_floating(type.dtype));
  return mask;
}

Arrays filled(Arrays arrays, const Types& types) {
  for (std::size_t i = 0; i < arrays.size(); ++i) arrays[i] = or_zeros(arrays[i], types[i]);
  return convert(arrays, types);
}

SplitVjp::SplitVjp(const Graph& graph, const Activity& activity) {
  const GraphPtr with_ops = with_idioms_as_ops(graph);
  forward =
      trace(graph.input_types(), [&](const Arrays& inputs) {
        const Linearization linear = linearize(with_ops ? *with_ops : graph, inputs, activity);
        // Whatever the pullback captures from the forward pass is a residual.
        const Closure pullback =
            trace(selected(graph.output_types(), activity.seeded), [&](const Arrays& seeds) {
              return filled(selected(linear.pullback(scattered(seeds, activity.seeded)), activity.wanted),
                            selected(graph.input_types(), activity.wanted));
            });
        backward = pullback.graph;
        Arrays known = inputs;
        for (const Array& residual : pullback.captures) {
          const auto found = std::ranges::find_if(known, [&](const Array& x) { return x.is(residual); });
          sources.push_back(found - known.begin());
          if (found == known.end()) known.push_back(residual);
        }
        return joined(linear.outputs, part(known, inputs.size()));
      }).graph;
}

Arrays SplitVjp::residuals(const Arrays& inputs, const Arrays& saved) const {
  Arrays picked;
  for (const std::size_t source : sources)
    picked.push_back(source < inputs.size() ? inputs[source] : saved[source - inputs.size()]);
  return picked;
}

}  // namespace shoal::detail
