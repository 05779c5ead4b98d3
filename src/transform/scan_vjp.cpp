// The gradient of a scan: a scan that also stacks its residuals, and one in the other direction that reads
// them.

#include <algorithm>
#include <map>
#include <optional>
#include <string_view>
#include <utility>

#include "ops/rules.h"
#include "ops/trace.h"
#include "transform/linearize.h"
#include "transform/scan.h"

namespace shoal::detail {
namespace {

const Node* made_by(const Graph& graph, std::string_view op, ValueId value) {
  const auto node = std::ranges::find(graph.nodes(), ValueIds{value}, &Node::outputs);
  return node != graph.nodes().end() && node->op == op ? &*node : nullptr;
}

/// A product of matrices that are together smaller than their result.
struct ThinProduct {
  const Node* matmul;
  /// Null unless the result is then transposed.
  const Node* transposition;
};

std::optional<ThinProduct> as_thin_product(const Graph& graph, ValueId value) {
  const Node* const transposition = made_by(graph, "transpose", value);
  const Node* const matmul =
      made_by(graph, "matmul", transposition != nullptr ? transposition->inputs[0] : value);
  if (matmul == nullptr || graph.type(value).rank() != 2 ||
      graph.type(matmul->inputs[0]).size() + graph.type(matmul->inputs[1]).size() > graph.type(value).size())
    return std::nullopt;
  return ThinProduct{matmul, transposition};
}

/// The outputs of `body` that views and elementwise ops make of the captures, and `Array()` for the others.
/// Other ops could round differently outside the loop, and gradients such as maximum's compare bits.
Arrays same_in_every_step(const Graph& body, const Arrays& captures) {
  const Arrays inputs = joined(Arrays(body.inputs().size() - captures.size()), captures);
  return replay(body, inputs, [](const Node& node, const Arrays& operands) {
    const Op& op = find_op(node.op);
    const bool can_move = (op.view || op.elementwise) && node.annotation.device.empty();
    return can_move ? apply_if_defined(node, operands) : Arrays(node.outputs.size());
  });
}

/// [steps, rows, columns] as one matrix.
Array all_rows(const Array& stacked) {
  return reshape(stacked, {stacked.shape(0) * stacked.shape(1), stacked.shape(2)});
}

class ScanVjp {
 public:
  ScanVjp(const Attributes& attributes, Arrays inputs, const Activity& activity)
      : form_(attributes),
        inputs_(std::move(inputs)),
        first_capture_(form_.carried + form_.scanned),
        output_types_(form_.output_types()),
        // Any floating-point carry may pass a gradient from one step to the next.
        carry_active_(floating(part(output_types_, 0, form_.carried))),
        activity_{joined(carry_active_, part(activity.wanted, form_.carried)),
                  joined(carry_active_, part(activity.seeded, form_.carried))},
        split_(*form_.body, activity_),
        passed_(std::ranges::count(carry_active_, true)),
        row_terms_(std::ranges::count(part(activity.wanted, form_.carried, form_.scanned), true)) {
    // A residual that all steps share, such as a transposed weight, is kept once.
    const Arrays shared = same_in_every_step(*split_.forward, part(inputs_, first_capture_));
    residuals_ = split_.residuals(joined(Arrays(form_.carried), part(inputs_, form_.carried)),
                                  part(shared, output_types_.size()));
    for (std::size_t i = 0; i < residuals_.size(); ++i) {
      stacked_.push_back(!residuals_[i].defined());
      varies_.push_back(stacked_[i] || split_.sources[i] < first_capture_);
    }
    for (const ValueId term : part(split_.backward->outputs(), passed_ + row_terms_)) {
      const std::optional<ThinProduct> product = as_thin_product(*split_.backward, term);
      accumulated_.push_back(!product);
      if (product) deferred_.push_back(*product);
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
    residuals_ = replaced(residuals_, stacked_, part(results, outputs));
    return part(results, 0, outputs);
  }

  Arrays operator()(const Arrays& cotangents) const {
    const Arrays seeds =
        filled(selected(cotangents, activity_.seeded), selected(output_types_, activity_.seeded));
    const Types sums = selected(part(split_.backward->output_types(), passed_ + row_terms_), accumulated_);
    const Arrays results =
        scan_arrays({form_.steps.length, !form_.steps.reverse},
                    joined(part(seeds, 0, passed_), filled(Arrays(sums.size()), sums)),
                    joined(part(seeds, passed_), selected(residuals_, varies_)),
                    [&](const Arrays& own) { return step_back(own, sums.size(), seeds.size() - passed_); });

    Arrays of_captures = scattered(part(results, passed_, sums.size()), accumulated_);
    const Arrays factors = part(results, passed_ + sums.size() + row_terms_);
    for (std::size_t i = 0, next = 0; i < of_captures.size(); ++i) {
      if (accumulated_[i]) continue;
      const Arrays operands{transpose(all_rows(factors[2 * next])), all_rows(factors[2 * next + 1])};
      const auto [matmul, transposition] = deferred_[next++];
      of_captures[i] = call(find_op(matmul->op), matmul->attributes, operands);
      if (transposition != nullptr)
        of_captures[i] = call(find_op(transposition->op), transposition->attributes, {of_captures[i]});
    }
    return scattered(
        joined(joined(part(results, 0, passed_), part(results, passed_ + sums.size(), row_terms_)),
               of_captures),
        activity_.wanted);
  }

 private:
  /// Carries the carry's cotangents and `sums` running sums. Gives the xs' cotangents and the deferred
  /// factors.
  [[nodiscard]] Arrays step_back(const Arrays& own, std::size_t sums, std::size_t row_seeds) const {
    const Arrays seeds = joined(part(own, 0, passed_), part(own, passed_ + sums, row_seeds));
    const Arrays residuals = replaced(residuals_, varies_, part(own, passed_ + sums + row_seeds));
    std::map<const Node*, Arrays> operands;
    const Arrays terms =
        replay(*split_.backward, joined(seeds, residuals), [&](const Node& node, const Arrays& inputs) {
          operands[&node] = inputs;
          return apply_op(find_op(node.op), node.attributes, inputs);
        });
    Arrays outputs = part(terms, 0, passed_);
    for (const Array& term : selected(part(terms, passed_ + row_terms_), accumulated_))
      outputs.push_back(own[outputs.size()] + term);
    outputs = joined(outputs, part(terms, passed_, row_terms_));
    for (const ThinProduct& product : deferred_)
      outputs = joined(outputs, {transpose(operands[product.matmul][0]), operands[product.matmul][1]});
    return outputs;
  }

  ScanForm form_;
  Arrays inputs_;
  std::size_t first_capture_;
  Types output_types_;
  Mask carry_active_;
  Activity activity_;
  SplitVjp split_;
  /// The backward graph gives this many cotangents for the carry, then for the xs, and then the captures'.
  std::size_t passed_, row_terms_;
  /// By residual: whether the forward scan stacks it, and whether it has one row per step, as the xs have
  /// too.
  Mask stacked_, varies_;
  /// By wanted capture: whether its cotangent is summed step by step.
  Mask accumulated_;
  /// The others are sums of thin products, as for a recurrent weight. Stacking the factors and multiplying
  /// once after the loop saves a pass over the weight in every step.
  std::vector<ThinProduct> deferred_;
  Arrays residuals_;
};

}  // namespace

Linearization linearize_scan(const Attributes& attributes, const Arrays& inputs, const Activity& activity) {
  ScanVjp vjp(attributes, inputs, activity);
  Arrays outputs = vjp.forward();
  return {std::move(outputs), std::move(vjp)};
}

}  // namespace shoal::detail
