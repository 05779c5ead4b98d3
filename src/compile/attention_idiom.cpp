// Attention in plain ops: a product, scaling, a bias and a mask, a softmax, and a second product.
//
// einsum puts reshapes and transposes between those. So the axes of the softmax get names, which are followed
// through the views to both products. There they tell the batch and the heads from the queries.

#include <algorithm>
#include <cmath>
#include <limits>

#include "compile/idiom.h"
#include "ops/rules.h"
#include "ops/trace.h"
#include "shoal/linalg.h"

namespace shoal::detail {
namespace {

/// Axes of the softmax, by their numbers. Those of extent 1 are left out.
using Names = std::vector<int>;
/// For each axis of a value, the names that it is merged from.
using Grouping = std::vector<Names>;

/// Stands for the axis that a product sums over or brings in.
constexpr int kDepth = -1;

Names flattened(const Grouping& grouping) {
  Names names;
  for (const Names& group : grouping) names = joined(std::move(names), group);
  return names;
}

/// The extents of the names.
struct Frame {
  Shape shape;
  std::int64_t depth = 1;

  [[nodiscard]] std::int64_t extent(const Names& names) const { return element_count(extents(names)); }
  [[nodiscard]] Shape extents(const Names& names) const {
    Shape all;
    for (const int name : names) all.push_back(name == kDepth ? depth : shape[name]);
    return all;
  }

  [[nodiscard]] Grouping own_grouping() const {
    Grouping grouping(shape.size());
    for (int axis = 0; axis < std::ssize(shape); ++axis) {
      if (shape[axis] > 1) grouping[axis] = {axis};
    }
    return grouping;
  }

  /// Nothing if `target` would split a name.
  [[nodiscard]] std::optional<Grouping> reshaped(const Grouping& grouping, const Shape& target) const {
    const Names names = flattened(grouping);
    Grouping result(target.size());
    auto next = names.begin();
    for (std::size_t axis = 0; axis < target.size(); ++axis) {
      while (extent(result[axis]) < target[axis] && next != names.end()) result[axis].push_back(*next++);
      if (extent(result[axis]) != target[axis]) return std::nullopt;
    }
    return result;
  }

  /// The same elements as `x` has, grouped in another way.
  [[nodiscard]] Array regrouped(const Array& x, const Grouping& from, const Grouping& to) const {
    const Names names = flattened(from);
    std::vector<int> order;
    for (const int name : flattened(to))
      order.push_back(static_cast<int>(std::ranges::find(names, name) - names.begin()));
    Shape target;
    for (const Names& group : to) target.push_back(extent(group));
    return reshape(transpose(reshape(x, extents(names)), order), target);
  }
};

/// Follows `grouping` through a view, with the flow or against it.
std::optional<Grouping> through_view(const GraphIndex& index, const Frame& frame, const Node& view,
                                     const Grouping& grouping, bool forward) {
  if (view.op == "reshape")
    return frame.reshaped(grouping, index.shape(forward ? view.outputs[0] : view.inputs[0]));
  if (view.op == "cast" && index.type(view.inputs[0]).dtype == index.type(view.outputs[0]).dtype)
    return grouping;
  if (view.op != "transpose") return std::nullopt;
  const Shape& order = view.attributes.integers("order");
  Grouping result(grouping.size());
  for (std::size_t axis = 0; axis < order.size(); ++axis) {
    if (forward) {
      result[axis] = grouping[order[axis]];
    } else {
      result[order[axis]] = grouping[axis];
    }
  }
  return result;
}

/// A matrix or a stack of them, one of whose last two axes is the keys.
struct Matrices {
  Grouping batch;
  Names queries;
  bool keys_are_last;

  static std::optional<Matrices> of(const Grouping& grouping, int keys) {
    if (grouping.size() < 2) return std::nullopt;
    const Names& rows = grouping[grouping.size() - 2];
    const Names& columns = grouping.back();
    if (rows != Names{keys} && columns != Names{keys}) return std::nullopt;
    return Matrices{part(grouping, 0, grouping.size() - 2), columns == Names{keys} ? rows : columns,
                    columns == Names{keys}};
  }

  /// The grouping of an operand or a result that has `own` where these have it, and the depth on the other
  /// axis.
  [[nodiscard]] Grouping with_depth(const Names& own, bool own_is_last) const {
    return joined(batch, own_is_last ? Grouping{{kDepth}, own} : Grouping{own, {kDepth}});
  }
};

struct Attention {
  Frame frame;
  int keys = 0;
  Matrices scores{}, weights{};
  double scale = 1;
  bool has_bias = false, has_mask = false;
  /// The mask gives hidden keys a score of minus infinity, and not just a very low one.
  bool hides_for_good = false;
  /// Whether the mask is true where it hides.
  bool mask_hides = false;
  bool is_rounded = false;

  /// From the queries, the keys and the values, followed by the bias and the mask if there are any.
  Array operator()(const Arrays& operands) const {
    // The last of the queries' axes gives the positions, and the others are heads that share their keys.
    Names batch = flattened(scores.batch);
    Names group = scores.queries;
    std::ranges::sort(batch);
    std::ranges::sort(group);
    const auto take_last = [](Names& names) {
      return names.empty() ? Names() : Names{std::exchange(names, part(names, 0, names.size() - 1)).back()};
    };
    const Names positions = take_last(group);
    const Names key_heads = take_last(batch);
    const Names heads = joined(key_heads, group);

    const bool is_plain = scores.keys_are_last;
    Frame sized = frame;
    sized.depth = operands[0].shape(is_plain ? -1 : -2);
    Array q = sized.regrouped(operands[0], scores.with_depth(scores.queries, !is_plain),
                              {batch, positions, heads, {kDepth}});
    const Array k = sized.regrouped(operands[1], scores.with_depth({keys}, is_plain),
                                    {batch, {keys}, key_heads, {kDepth}});
    sized.depth = operands[2].shape(weights.keys_are_last ? -1 : -2);
    const Array v = sized.regrouped(operands[2], weights.with_depth({keys}, !weights.keys_are_last),
                                    {batch, {keys}, key_heads, {kDepth}});

    AttentionOptions options{.scale = scale};
    const Grouping planes{batch, heads, positions, {keys}};
    if (has_bias) options.bias = as_planes(operands[3], planes);
    if (has_mask) {
      const Array given = as_planes(operands.back(), planes);
      const Array visible = mask_hides ? ~given : given;
      // Where all keys are hidden, their scores are equal, and depend on nothing. Infinite ones give NaN.
      const Array sees_any = any(visible, 3, true);
      options.mask = visible | ~sees_any;
      q = where(swapaxes(sees_any, 1, 2), q, hides_for_good ? std::numeric_limits<double>::quiet_NaN() : 0.0);
    }
    const Closure attend =
        trace({}, [&](const Arrays& /*none*/) { return Arrays{attention(q, k, v, options)}; });
    const Arrays attended =
        replay(*attend.graph, attend.captures, [&](const Node& node, const Arrays& inputs) {
          const bool rounds = is_rounded && node.op == "attention";
          return apply_op(find_op(node.op),
                          rounds ? node.attributes.with("operands", DType::bf16) : node.attributes, inputs);
        });
    return sized.regrouped(attended[0], {batch, positions, heads, {kDepth}},
                           weights.with_depth(weights.queries, !weights.keys_are_last));
  }

  /// An array that broadcasts to the softmax, as one that broadcasts to `planes`.
  [[nodiscard]] Array as_planes(const Array& x, Grouping planes) const {
    const Shape given = joined(Shape(frame.shape.size() - x.ndim(), 1), x.shape());
    Frame own{Shape(given.size(), 1)};
    for (Names& group : planes) {
      if (std::ranges::all_of(group, [&](int name) { return given[name] == 1; })) group.clear();
      for (const int name : group) own.shape[name] = frame.shape[name];
    }
    return own.regrouped(broadcast_to(reshape(x, given), own.shape), own.own_grouping(), planes);
  }
};

class AttentionMatcher {
 public:
  explicit AttentionMatcher(const GraphIndex& index) : index_(index) {}

  std::optional<Idiom> match(const Node& division) {
    const std::optional<ValueId> scores = input_of_softmax(division);
    if (!scores || !find_scores(*scores)) return std::nullopt;
    const Node* const mixing = find_mixing(division.outputs[0]);
    if (mixing == nullptr) return std::nullopt;
    const Names batch = flattened(found_.scores.batch);
    if (!std::ranges::is_permutation(batch, flattened(found_.weights.batch))) return std::nullopt;
    ValueIds operands{queries_, keys_, mixing->inputs[found_.weights.keys_are_last ? 1 : 0]};
    if (found_.has_bias) operands.push_back(bias_);
    if (found_.has_mask) operands.push_back(mask_);
    return Idiom{mixing->outputs[0], operands, found_};
  }

 private:
  /// Scores this low get a weight of exactly zero beside any score that a model gives.
  static constexpr double kHiddenScore = -1e8;

  [[nodiscard]] const Frame& frame() const { return found_.frame; }

  std::optional<ValueId> input_of_softmax(const Node& division) {
    const Node* const exp = index_.producer(division.inputs[0], "exp");
    const ValueId total = index_.before(division.inputs[1], {"broadcast"});
    const Node* const sum = index_.producer(index_.before(total, {"reshape"}), "reduce_sum");
    if (exp == nullptr || sum == nullptr || sum->inputs != exp->outputs ||
        sum->attributes.integers("axes").size() != 1)
      return std::nullopt;
    found_.frame = {index_.shape(exp->outputs[0])};
    found_.keys = static_cast<int>(sum->attributes.integers("axes")[0]);
    Shape by_query = frame().shape;
    by_query[found_.keys] = 1;
    if (index_.shape(total) != by_query || index_.shape(division.outputs[0]) != frame().shape)
      return std::nullopt;
    // A softmax does not change when all scores of a query are shifted, as by their maximum.
    const Node* const shift = index_.producer(exp->inputs[0], "subtract");
    if (shift == nullptr || index_.shape(index_.before(shift->inputs[1], {"broadcast"})) != by_query ||
        index_.shape(shift->inputs[0]) != frame().shape)
      return std::nullopt;
    return shift->inputs[0];
  }

  /// Walks back from the softmax to the product of the queries and the keys.
  bool find_scores(ValueId value) {
    std::optional<Grouping> grouping = frame().own_grouping();
    for (const Node* node = index_.producer(value); node != nullptr && grouping;
         node = index_.producer(value)) {
      if (node->op == "matmul") return take_scores(*node, *grouping);
      if (!find_op(node->op).elementwise || node->op == "cast") {
        if (node->inputs.size() != 1) return false;
        grouping = through_view(index_, frame(), *node, *grouping, false);
        value = node->inputs[0];
        continue;
      }
      const std::optional<ValueId> operand = before_step(*node, *grouping == frame().own_grouping());
      if (!operand || index_.shape(*operand) != index_.shape(value)) return false;
      value = *operand;
    }
    return false;
  }

  /// Notes a step that scales, biases or masks the scores, and gives the scores before it.
  std::optional<ValueId> before_step(const Node& node, bool is_in_frame) {
    const ValueIds& in = node.inputs;
    if (node.op == "multiply" || node.op == "divide") {
      const bool is_first = node.op == "multiply" && index_.number(in[0]);
      const std::optional<double> factor = index_.number(in[is_first ? 0 : 1]);
      if (!factor || !(*factor > 0) || !std::isfinite(*factor)) return std::nullopt;
      found_.scale *= node.op == "multiply" ? *factor : 1 / *factor;
      return in[is_first ? 1 : 0];
    }
    // The op adds its bias to scores that are already scaled, and masks them last.
    if (!is_in_frame || found_.scale != 1 || found_.has_bias) return std::nullopt;
    if (node.op == "add") {
      // A bias that hides keys too could put the visible ones as low as the hidden.
      if (found_.has_mask && !found_.hides_for_good) return std::nullopt;
      const bool is_first = !comes_from_product(in[0]);
      found_.has_bias = true;
      bias_ = index_.before(in[is_first ? 0 : 1], {"broadcast"});
      return in[is_first ? 1 : 0];
    }
    if (node.op != "where" || found_.has_mask) return std::nullopt;
    found_.mask_hides = index_.number(in[1]).has_value();
    const double hidden = index_.number(in[found_.mask_hides ? 1 : 2]).value_or(0);
    if (!(hidden <= kHiddenScore)) return std::nullopt;
    found_.hides_for_good = std::isinf(hidden);
    found_.has_mask = true;
    mask_ = index_.before(in[0], {"broadcast"});
    return in[found_.mask_hides ? 2 : 1];
  }

  [[nodiscard]] bool comes_from_product(ValueId value) const {
    if (index_.shape(value) != frame().shape) return false;
    for (;;) {
      value = index_.before(value, {"reshape", "transpose", "cast", "divide"});
      const Node* const scaling = index_.producer(value, "multiply");
      if (scaling == nullptr) return index_.producer(value, "matmul") != nullptr;
      value = scaling->inputs[index_.number(scaling->inputs[0]) ? 1 : 0];
    }
  }

  bool take_scores(const Node& product, const Grouping& grouping) {
    const std::optional<Matrices> scores = Matrices::of(grouping, found_.keys);
    if (!scores || index_.type(product.inputs[0]).size() == 0) return false;
    found_.scores = *scores;
    found_.is_rounded = product.attributes.find("operands") != nullptr;
    queries_ = product.inputs[scores->keys_are_last ? 0 : 1];
    keys_ = product.inputs[scores->keys_are_last ? 1 : 0];
    return true;
  }

  /// Walks on from the softmax to the product with the values. Weights that anything else reads would be
  /// computed twice.
  const Node* find_mixing(ValueId value) {
    std::optional<Grouping> grouping = frame().own_grouping();
    while (grouping && index_.readers(value).size() == 1) {
      const Node& node = *index_.readers(value).front();
      if (node.op == "matmul") {
        const std::optional<Matrices> weights = Matrices::of(*grouping, found_.keys);
        const bool sums_over_keys = weights && weights->keys_are_last == (node.inputs[0] == value);
        if (!sums_over_keys || index_.type(node.outputs[0]).size() == 0) return nullptr;
        found_.weights = *weights;
        return &node;
      }
      grouping = through_view(index_, frame(), node, *grouping, true);
      if (grouping) value = node.outputs[0];
    }
    return nullptr;
  }

  const GraphIndex& index_;
  Attention found_;
  ValueId queries_ = 0, keys_ = 0, bias_ = 0, mask_ = 0;
};

}  // namespace

std::optional<Idiom> match_attention(const GraphIndex& index, const Node& anchor) {
  return AttentionMatcher(index).match(anchor);
}

}  // namespace shoal::detail
