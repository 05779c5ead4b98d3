#include "transform/scan.h"

#include <utility>

#include "ops/promotion.h"
#include "ops/rules.h"
#include "shoal/control_flow.h"
#include "transform/batching.h"
#include "transform/tree_trace.h"

namespace shoal::detail {
namespace {

bool fits_body(const Attributes& attributes, const Types& inputs) {
  const ScanForm form(attributes);
  Types taken = form.body->input_types();
  const Types given = form.body->output_types();
  if (form.steps.length < 0 || form.carried > std::min(taken.size(), given.size()) ||
      form.scanned > taken.size() - form.carried)
    return false;
  for (std::size_t i = form.carried; i < form.carried + form.scanned; ++i)
    taken[i] = stacked_type(taken[i], form.steps.length);
  return all_match(inputs, taken) && all_match(part(taken, 0, form.carried), part(given, 0, form.carried));
}

Types infer_scan(const Attributes& attributes, const Types& /*inputs*/) {
  return ScanForm(attributes).output_types();
}

Batched batch_scan(const Batching& call) {
  const ScanForm form(call.attributes);
  // A carry is mapped as soon as any step makes it so.
  Mask carry = part(call.mapped, 0, form.carried);
  Mask outputs;
  for (bool grew = true; grew;) {
    outputs = mapped_outputs(*form.body, joined(carry, part(call.mapped, form.carried)), call.axis);
    const Mask before = std::exchange(carry, either(carry, outputs));
    grew = carry != before;
  }
  const Mask ys = part(outputs, form.carried);
  const Arrays initial = spread_to({part(call.inputs, 0, form.carried), call.mapped}, carry, call.axis);
  const Arrays xs =
      swap_leading(part(call.inputs, form.carried, form.scanned), part(call.mapped, form.carried));
  const Arrays results = scan_arrays(form.steps, initial, xs, [&](const Arrays& own) {
    const Batched inputs{joined(own, part(call.inputs, own.size())),
                         joined(carry, part(call.mapped, form.carried))};
    return spread_to(batch(*form.body, inputs, call.axis), joined(carry, ys), call.axis);
  });
  return {swap_leading(results, joined(Mask(form.carried), ys)), joined(carry, ys)};
}

const Op& kScan = define_op({.name = "scan",
                             .infer = infer_scan,
                             .accepts = fits_body,
                             .linearize = linearize_scan,
                             .batch = batch_scan,
                             .kernel = bind_scan});

std::int64_t step_count(const Arrays& xs, std::optional<std::int64_t> length) {
  for (const Array& x : xs) {
    if (x.ndim() == 0 || x.shape(0) != length.value_or(x.shape(0))) {
      fail("scan: xs is ({}){}. Give every leaf one row per step on its first axis.", to_string(types_of(xs)),
           length ? fmt::format(", for {} steps", *length) : "");
    }
    length = x.shape(0);
  }
  if (!length || *length < 0)
    fail("scan: there is nothing to scan over. Give xs with at least one array, or a length of 0 or more.");
  return *length;
}

}  // namespace

ScanForm::ScanForm(const Attributes& attributes)
    : steps{attributes.integer("length"), attributes.flag("reverse")},
      carried(attributes.integer("carried")),
      scanned(attributes.integer("scanned")),
      body(attributes.graph("body")) {}

Types ScanForm::output_types() const {
  Types types = body->output_types();
  for (std::size_t i = carried; i < types.size(); ++i) types[i] = stacked_type(types[i], steps.length);
  return types;
}

Closure trace_loop_body(std::string_view caller, Arrays& carry, const Types& rows,
                        FunctionRef<Arrays(const Arrays&)> body) {
  // A weak carry, such as a plain 0, takes the dtype that the body gives it, which calls for another trace.
  Closure closure;
  for (bool settled = false; !settled;) {
    settled = true;
    closure = trace(joined(types_of(carry), rows), [&](const Arrays& inputs) {
      Arrays outputs = body(inputs);
      for (std::size_t i = 0; i < carry.size(); ++i) {
        const Type common = common_type(types_of({carry[i], outputs[i]}));
        if (outputs[i].weakly_typed()) outputs[i] = convert(outputs[i], common.dtype, common.weak);
      }
      return outputs;
    });
    const Types results = closure.graph->output_types();
    for (std::size_t i = 0; i < carry.size(); ++i) {
      if (carry[i].weakly_typed() && carry[i].shape() == results[i].shape &&
          type_of(carry[i]) != results[i]) {
        const Type common = common_type({type_of(carry[i]), results[i]});
        if (common.dtype == results[i].dtype) {
          carry[i] = convert(carry[i], common.dtype, common.weak);
          settled = false;
        }
      }
      if (!type_of(carry[i]).matches(results[i])) {
        fail("{}: leaf {} of the carry goes in as {} and comes out as {}. Keep its dtype and shape.", caller,
             i, to_string(type_of(carry[i])), to_string(results[i]));
      }
    }
  }
  return closure;
}

Arrays scan_arrays(const Steps& steps, Arrays carry, const Arrays& xs,
                   FunctionRef<Arrays(const Arrays&)> body) {
  const Closure closure = trace_loop_body("scan", carry, row_types(xs), body);
  const Attributes attributes{{"length", steps.length},
                              {"reverse", steps.reverse},
                              {"carried", std::ssize(carry)},
                              {"scanned", std::ssize(xs)},
                              {"body", closure.graph}};
  return apply_op(kScan, attributes, joined(joined(std::move(carry), xs), closure.captures));
}

FlatResult scan(const FlatArguments& arguments, const TreeFunction& body, const ScanOptions& options) {
  const Arrays xs = part(arguments.leaves, arguments.counts[0]);
  FlatResult result;
  result.leaves = scan_arrays({step_count(xs, options.length), options.reverse},
                              part(arguments.leaves, 0, arguments.counts[0]), xs,
                              keeping_skeleton(body, result.skeleton));
  return result;
}

}  // namespace shoal::detail
