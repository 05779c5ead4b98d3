#include "transform/scan.h"

#include <algorithm>
#include <utility>

#include "ops/promotion.h"
#include "ops/rules.h"
#include "shoal/control_flow.h"
#include "transform/batching.h"
#include "transform/linearize.h"
#include "transform/tree_trace.h"

namespace shoal::detail {
namespace {

Types infer_scan(const Attributes& attributes, const Types& /*inputs*/) {
  const ScanForm form(attributes);
  Types types = form.body->output_types();
  for (std::size_t i = form.carried; i < types.size(); ++i)
    types[i] = stacked_type(types[i], form.steps.length);
  return types;
}

/// A scan that also stacks its residuals, and one in the other direction that reads them.
class ScanVjp {
 public:
  ScanVjp(const Attributes& attributes, Arrays inputs, const Activity& activity)
      : form_(attributes),
        inputs_(std::move(inputs)),
        first_capture_(form_.carried + form_.scanned),
        output_types_(infer_scan(attributes, {})),
        // Any floating-point carry may pass a gradient from one step to the next.
        carry_active_(floating(part(output_types_, 0, form_.carried))),
        activity_{joined(carry_active_, part(activity.wanted, form_.carried)),
                  joined(carry_active_, part(activity.seeded, form_.carried))},
        split_(*form_.body, activity_) {
    for (const std::size_t source : split_.sources) {
      stacked_.push_back(source < form_.carried || source >= inputs_.size());
      varies_.push_back(source < first_capture_ || source >= inputs_.size());
    }
  }

  Arrays forward() {
    const std::size_t outputs = output_types_.size();
    const Arrays results =
        scan_arrays(form_.steps, part(inputs_, 0, form_.carried), part(inputs_, form_.carried, form_.scanned),
                    [&](const Arrays& own) {
                      const Arrays inputs = joined(own, part(inputs_, first_capture_));
                      const Arrays values = replay(*split_.forward, inputs);
                      return joined(part(values, 0, outputs),
                                    selected(split_.residuals(inputs, part(values, outputs)), stacked_));
                    });
    residuals_ = scattered(part(results, outputs), stacked_);
    for (std::size_t i = 0; i < residuals_.size(); ++i)
      residuals_[i] = stacked_[i] ? residuals_[i] : inputs_[split_.sources[i]];
    return part(results, 0, outputs);
  }

  /// Carries the cotangents of the carry and the running sums for the captures.
  Arrays operator()(const Arrays& cotangents) const {
    const Arrays seeds =
        filled(selected(cotangents, activity_.seeded), selected(output_types_, activity_.seeded));
    const Types summed =
        selected(types_of(part(inputs_, first_capture_)), part(activity_.wanted, first_capture_));
    const auto passed = static_cast<std::size_t>(std::ranges::count(carry_active_, true));
    const std::size_t carried = passed + summed.size();

    const auto step = [&](const Arrays& own) {
      const Arrays row_seeds = part(own, carried, seeds.size() - passed);
      const Arrays residuals = replaced(residuals_, varies_, part(own, carried + row_seeds.size()));
      const Arrays terms =
          replay(*split_.backward, joined(joined(part(own, 0, passed), row_seeds), residuals));
      Arrays carry = part(terms, 0, passed);
      for (std::size_t i = 0; i < summed.size(); ++i)
        carry.push_back(own[passed + i] + terms[terms.size() - summed.size() + i]);
      return joined(carry, part(terms, passed, terms.size() - carried));
    };
    const Arrays results = scan_arrays({form_.steps.length, !form_.steps.reverse},
                                       joined(part(seeds, 0, passed), filled(Arrays(summed.size()), summed)),
                                       joined(part(seeds, passed), selected(residuals_, varies_)), step);
    return scattered(joined(joined(part(results, 0, passed), part(results, carried)),
                            part(results, passed, summed.size())),
                     activity_.wanted);
  }

 private:
  ScanForm form_;
  Arrays inputs_;
  std::size_t first_capture_;
  Types output_types_;
  Mask carry_active_;
  Activity activity_;
  SplitVjp split_;
  /// By residual: whether the forward scan stacks it, and whether it has one row per step, as the xs have
  /// too.
  Mask stacked_, varies_;
  Arrays residuals_;
};

Linearization linearize_scan(const Attributes& attributes, const Arrays& inputs, const Activity& activity) {
  ScanVjp vjp(attributes, inputs, activity);
  Arrays outputs = vjp.forward();
  return {std::move(outputs), std::move(vjp)};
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

Arrays scan_arrays(const Steps& steps, Arrays carry, const Arrays& xs,
                   FunctionRef<Arrays(const Arrays&)> body) {
  const Types rows = row_types(xs);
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
        fail("scan: leaf {} of the carry goes in as {} and comes out as {}. Keep its dtype and shape.", i,
             to_string(type_of(carry[i])), to_string(results[i]));
      }
    }
  }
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
