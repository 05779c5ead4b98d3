#include "shoal/autodiff.h"

#include "compile/idioms.h"
#include "ops/named_axes.h"
#include "ops/promotion.h"
#include "ops/rules.h"
#include "transform/linearize.h"
#include "transform/tree_trace.h"
#include "transform/variance.h"

namespace shoal::detail {
namespace {

Linearization linearize_closure(const Closure& closure, const Arrays& primals, const Mask& seeded) {
  const Types types = types_of(primals);
  const GraphPtr with_ops = with_idioms_as_ops(*closure.graph);
  Linearization linear = linearize(with_ops ? *with_ops : *closure.graph, joined(primals, closure.captures),
                                   {joined(floating(types), Mask(closure.captures.size())), seeded});
  if (const std::vector<MapAxis> axes = checked_axes(); !axes.empty()) {
    linear.pullback = [axes, primals, outputs = linear.outputs,
                       all = std::move(linear.pullback)](const Arrays& seeds) {
      const Arrays terms = part(all(cotangent_terms(axes, seeds, outputs)), 0, primals.size());
      return whole_cotangents(axes, filled(terms, types_of(primals)), primals);
    };
  }
  linear.pullback = [types, all = std::move(linear.pullback)](const Arrays& seeds) {
    return filled(part(all(seeds), 0, types.size()), types);
  };
  return linear;
}

Arrays checked_seeds(Arrays cotangents, const Types& outputs) {
  bool fit = cotangents.size() == outputs.size();
  for (std::size_t i = 0; fit && i < outputs.size(); ++i) fit = cotangents[i].shape() == outputs[i].shape;
  if (!fit) {
    fail("vjp: the cotangents are ({}), but the result is ({}). Give one of the same shape for each leaf.",
         to_string(types_of(cotangents)), to_string(outputs));
  }
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    cotangents[i] = is_floating(outputs[i].dtype) ? astype(cotangents[i], outputs[i].dtype) : Array();
  }
  return cotangents;
}

}  // namespace

FlatVjp vjp(const Arrays& primals, const TreeFunction& function) {
  std::any skeleton;
  const Closure closure = trace(types_of(primals), keeping_skeleton(function, skeleton));
  const Types outputs = closure.graph->output_types();
  Linearization linear = linearize_closure(closure, primals, floating(outputs));
  return {{std::move(linear.outputs), std::move(skeleton)},
          [outputs, pullback = std::move(linear.pullback)](const Arrays& cotangents) {
            return pullback(checked_seeds(cotangents, outputs));
          }};
}

FlatValueAndGrad value_and_grad(const Arrays& primals, const TreeFunction& function) {
  std::any skeleton;
  const Closure closure = trace(types_of(primals), keeping_skeleton(function, skeleton));
  const Types outputs = closure.graph->output_types();
  if (outputs.empty() || outputs[0].rank() != 0 || !is_floating(outputs[0].dtype)) {
    fail(
        "grad: the function returns ({}), but has to return a floating-point scalar. Reduce it with sum or "
        "mean, or use vjp.",
        to_string(outputs));
  }
  const Mask seeded = joined({true}, Mask(outputs.size() - 1));
  Linearization linear = linearize_closure(closure, primals, seeded);
  Arrays gradients = linear.pullback(scattered({convert(1, outputs[0].dtype)}, seeded));
  return {{std::move(linear.outputs), std::move(skeleton)}, std::move(gradients)};
}

}  // namespace shoal::detail
