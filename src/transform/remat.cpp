#include <algorithm>

#include "ops/rules.h"
#include "ops/views.h"
#include "shoal/autodiff.h"
#include "transform/batching.h"
#include "transform/linearize.h"
#include "transform/tree_trace.h"

namespace shoal::detail {
namespace {

Arrays rematerialized(FunctionRef<Arrays()> function);

Linearization linearize_remat(const Attributes& attributes, const Arrays& inputs, const Activity& activity) {
  const GraphPtr& body = attributes.graph("body");
  return {rematerialized([&] { return replay(*body, inputs); }),
          [body, inputs, activity](const Arrays& cotangents) {
            // Without the barriers, the compiler would merge this second forward pass with the first.
            Arrays again = inputs;
            std::ranges::transform(again, again.begin(), barrier);
            return linearize(*body, again, activity).pullback(cotangents);
          }};
}

Batched batch_remat(const Batching& call) {
  Batched result;
  const Arrays outputs = rematerialized([&] {
    result = batch(*call.attributes.graph("body"), {call.inputs, call.mapped}, call.axis);
    return result.values;
  });
  return {outputs, result.mapped};
}

const Op& kRemat = define_op({
    .name = "remat",
    .infer = [](const Attributes& attributes,
                const Types& /*inputs*/) { return attributes.graph("body")->output_types(); },
    .accepts = [](const Attributes& attributes,
                  const Types& inputs) { return all_match(inputs, attributes.graph("body")->input_types()); },
    .linearize = linearize_remat,
    .batch = batch_remat,
    .decompose = [](const Attributes& attributes,
                    const Arrays& inputs) { return replay(*attributes.graph("body"), inputs); },
});

Arrays rematerialized(FunctionRef<Arrays()> function) {
  if (!is_tracing()) return function();
  const Closure closure = trace({}, [&](const Arrays& /*inputs*/) { return function(); });
  return apply_op(kRemat, {{"body", closure.graph}}, closure.captures);
}

}  // namespace

FlatResult Remat::operator()(const FlatArguments& arguments, const TreeFunction& function) const {
  FlatResult result;
  result.leaves =
      rematerialized([&] { return keeping_skeleton(function, result.skeleton)(arguments.leaves); });
  return result;
}

}  // namespace shoal::detail
