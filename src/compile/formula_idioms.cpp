// Activations and norms, which everyone writes in another order. So the values around the one op that is not
// arithmetic are expanded into polynomials, and those are compared.

#include <algorithm>
#include <set>

#include "base/gelu.h"
#include "compile/idiom.h"
#include "compile/polynomial.h"
#include "ops/rules.h"
#include "shoal/linalg.h"

namespace shoal::detail {
namespace {

using Symbol = Polynomial::Symbol;

// The input, the anchor's result, and the means of the input and of its square along the last axis. A vector
// as long as that axis is `kFirstVector` plus its value.
constexpr Symbol kInput = 0;
constexpr Symbol kAnchor = 1;
constexpr Symbol kMean = 2;
constexpr Symbol kMeanSquare = 3;
constexpr Symbol kFirstVector = 4;

/// No idiom has a longer chain of ops on either side of its anchor, or more terms.
constexpr int kLongestChain = 14;
constexpr std::size_t kMostTerms = 12;

bool is_arithmetic(const Node& node) {
  static const std::set<std::string_view> ops{"add",    "subtract", "multiply",  "divide",
                                              "negate", "square",   "pow",       "maximum",
                                              "cast",   "reshape",  "broadcast", "reduce_sum"};
  return ops.contains(node.op);
}

/// The values that `next` leads to from `start` through arithmetic, in the order of the graph.
std::set<ValueId> values_around(ValueId start, const std::function<ValueIds(ValueId)>& next) {
  constexpr std::size_t kMostValues = 48;
  std::set<ValueId> found{start};
  ValueIds frontier{start};
  for (int step = 0; step < kLongestChain && found.size() < kMostValues; ++step) {
    for (const ValueId value : std::exchange(frontier, {})) {
      std::ranges::copy_if(next(value), std::back_inserter(frontier),
                           [&](ValueId other) { return found.insert(other).second; });
    }
  }
  return found;
}

/// What the anchor's operand is made from. The farthest comes first, as that idiom would replace the most.
ValueIds candidate_inputs(const GraphIndex& index, const Node& anchor) {
  const std::set<ValueId> values = values_around(anchor.inputs[0], [&](ValueId value) {
    const Node* const node = index.producer(value);
    return node != nullptr && is_arithmetic(*node) ? node->inputs : ValueIds();
  });
  ValueIds inputs;
  std::ranges::copy_if(values, std::back_inserter(inputs), [&](ValueId value) {
    return !index.number(value) && index.type(value).dtype == DType::f32;
  });
  return inputs;
}

/// What is made from the anchor's result, the farthest first.
ValueIds candidate_results(const GraphIndex& index, const Node& anchor) {
  const std::set<ValueId> values = values_around(anchor.outputs[0], [&](ValueId value) {
    ValueIds results;
    for (const Node* const node : index.readers(value)) {
      if (is_arithmetic(*node)) results.push_back(node->outputs[0]);
    }
    return results;
  });
  return {values.rbegin(), values.rend()};
}

Polynomial mean_square() { return Polynomial::of(kMeanSquare); }
Polynomial variance() { return mean_square() - Polynomial::of(kMean) * Polynomial::of(kMean); }

/// Expands values in terms of one input. It refuses any that does not line up with that input element by
/// element, row by row, or column by column.
class Expansion {
 public:
  using Result = std::optional<Polynomial>;

  Expansion(const GraphIndex& index, ValueId input, const Node& anchor)
      : index_(index), input_(input), shape_(index.shape(input)), rows_(shape_) {
    if (!rows_.empty()) rows_.back() = 1;
    known_[input] = Polynomial::of(kInput);
    known_[anchor.outputs[0]] = Polynomial::of(kAnchor);
  }

  Result operator()(ValueId value) { return expand(value, 2 * kLongestChain); }

 private:
  [[nodiscard]] bool has_rows() const {
    return shape_.size() > 1 && shape_.back() > 1 && element_count(rows_) > 1;
  }

  [[nodiscard]] bool is_vector(ValueId value) const {
    const Shape& shape = index_.shape(value);
    return has_rows() && !shape.empty() && shape.size() <= shape_.size() && shape.back() == shape_.back() &&
           element_count(shape) == shape.back();
  }

  Result expand(ValueId value, int steps) {
    if (const std::optional<double> number = index_.number(value)) return *number;
    if (const auto found = known_.find(value); found != known_.end()) return found->second;
    const Node* const node = index_.producer(value);
    Result result;
    if (node != nullptr && steps > 0 && index_.type(value).dtype == DType::f32 && is_arithmetic(*node))
      result = apply(*node, steps - 1);
    return known_[value] = result && result->terms().size() <= kMostTerms ? result : std::nullopt;
  }

  /// An input of an op that broadcasts it to `target`.
  Result operand(ValueId value, const Shape& target, int steps) {
    if (index_.number(value)) return expand(value, steps);
    const ValueId source = index_.before(value, {"broadcast"});
    const Shape& shape = index_.shape(value);
    if (target == shape_ && source != input_ && is_vector(source) && index_.type(source).dtype == DType::f32)
      return Polynomial::of(kFirstVector + source);
    return shape == target || (shape == rows_ && target == shape_) ? expand(value, steps) : std::nullopt;
  }

  Result apply(const Node& node, int steps) {
    const Shape& shape = index_.shape(node.outputs[0]);
    if (node.op == "reduce_sum") return sum_of_row(node, steps);
    if (node.op == "reshape") {
      const bool is_of_rows = has_rows() && (shape == rows_ || shape == part(rows_, 0, rows_.size() - 1));
      return is_of_rows || shape == index_.shape(node.inputs[0]) ? expand(node.inputs[0], steps)
                                                                 : std::nullopt;
    }
    Result a = operand(node.inputs[0], shape, steps);
    if (!a || node.op == "cast" || node.op == "broadcast") return a;
    if (node.op == "negate") return *a * -1.0;
    if (node.op == "square") return *a * *a;
    const Result b = operand(node.inputs[1], shape, steps);
    return b ? combine(node.op, *a, *b) : std::nullopt;
  }

  static Result combine(const std::string& op, const Polynomial& a, const Polynomial& b) {
    if (op == "add") return a + b;
    if (op == "subtract") return a - b;
    if (op == "multiply") return a * b;
    if (op == "divide") {
      const Result inverse = b.inverse();
      return inverse ? Result(a * *inverse) : std::nullopt;
    }
    if (op == "pow") return b.matches(2) ? Result(a * a) : b.matches(3) ? Result(a * a * a) : std::nullopt;
    // Flax keeps the mean square less the squared mean from going below zero, which only rounding could
    // cause.
    const Polynomial& other = a.matches(0) ? b : a;
    const bool is_spread = other.matches(variance()) || other.matches(mean_square());
    return (a.matches(0) || b.matches(0)) && is_spread ? Result(other) : std::nullopt;
  }

  Result sum_of_row(const Node& node, int steps) {
    if (!has_rows() || index_.shape(node.inputs[0]) != shape_ ||
        node.attributes.integers("axes") != Shape{std::ssize(shape_) - 1})
      return std::nullopt;
    const Result terms = expand(node.inputs[0], steps);
    if (!terms) return std::nullopt;
    Polynomial sum;
    for (const auto& [powers, coefficient] : terms->terms()) {
      Polynomial::Powers of_row = powers;
      const int power = of_row[kInput];
      of_row.erase(kInput);
      if (power < 0 || power > 2 || of_row.contains(kAnchor) ||
          of_row.lower_bound(kFirstVector) != of_row.end())
        return std::nullopt;
      const Polynomial mean = power == 0 ? 1 : Polynomial::of(power == 1 ? kMean : kMeanSquare);
      sum = sum + Polynomial(of_row, coefficient * static_cast<double>(shape_.back())) * mean;
    }
    return sum;
  }

  const GraphIndex& index_;
  ValueId input_;
  /// The input's shape, and the same with one value for each row.
  Shape shape_, rows_;
  std::map<ValueId, Result> known_;
};

struct Activation {
  std::string_view anchor;
  /// The anchor's operand, and the result.
  Polynomial operand, result;
  Array (*function)(const Array&);
};

const std::vector<Activation>& activations() {
  const Polynomial x = Polynomial::of(kInput);
  const Polynomial gated = x * Polynomial::of(kAnchor);
  const Polynomial cubic = x * kGeluLinear + x * x * x * kGeluCubic;
  static const std::vector<Activation> table{{"tanh", cubic * 0.5, (x + gated) * 0.5, gelu},
                                             {"sigmoid", cubic, gated, gelu},
                                             {"sigmoid", x, gated, silu},
                                             {"erf", x * kSqrtHalf, (x + gated) * 0.5, exact_gelu},
                                             {"erfc", x * -kSqrtHalf, gated * 0.5, exact_gelu}};
  return table;
}

/// The vectors that scale and shift `standard` to give `result`. Either may be missing.
struct Affine {
  std::optional<ValueId> scale, bias;

  static std::optional<Affine> between(const Polynomial& standard, const Polynomial& result) {
    Affine affine;
    for (const auto& [powers, coefficient] : result.terms()) {
      if (powers.empty() || powers.rbegin()->first < kFirstVector) continue;
      (powers.size() == 1 ? affine.bias : affine.scale) = powers.rbegin()->first - kFirstVector;
    }
    const auto vector_or = [](std::optional<ValueId> value, double otherwise) {
      return value ? Polynomial::of(kFirstVector + *value) : otherwise;
    };
    return result.matches(standard * vector_or(affine.scale, 1) + vector_or(affine.bias, 0))
               ? std::optional(affine)
               : std::nullopt;
  }
};

Idiom norm_idiom(ValueId result, ValueId input, Affine affine, bool is_centred, double epsilon) {
  const auto compute = [=](const Arrays& operands) {
    const Array& x = operands[0];
    const Array scale = affine.scale ? reshape(operands[1], {-1}) : ones({x.shape(-1)});
    const Array bias = affine.bias ? reshape(operands[2], {-1}) : zeros({x.shape(-1)});
    if (is_centred) return layer_norm(x, scale, bias, epsilon);
    return affine.bias ? rms_norm(x, scale, epsilon) + bias : rms_norm(x, scale, epsilon);
  };
  return {result, {input, affine.scale.value_or(input), affine.bias.value_or(input)}, compute};
}

}  // namespace

std::optional<Idiom> match_activation(const GraphIndex& index, const Node& anchor) {
  for (const ValueId input : candidate_inputs(index, anchor)) {
    if (index.shape(input) != index.shape(anchor.inputs[0])) continue;
    Expansion expand(index, input, anchor);
    const Expansion::Result operand = expand(anchor.inputs[0]);
    for (const Activation& activation : activations()) {
      if (anchor.op != activation.anchor || !operand || !operand->matches(activation.operand)) continue;
      for (const ValueId result : candidate_results(index, anchor)) {
        const Expansion::Result formula = expand(result);
        if (formula && formula->matches(activation.result) && index.shape(result) == index.shape(input))
          return Idiom{
              result, {input}, [function = activation.function](const Arrays& x) { return function(x[0]); }};
      }
    }
  }
  return std::nullopt;
}

std::optional<Idiom> match_norm(const GraphIndex& index, const Node& anchor) {
  const Polynomial inverse_spread({{kAnchor, anchor.op == "rsqrt" ? 1 : -1}}, 1);
  for (const ValueId input : candidate_inputs(index, anchor)) {
    Expansion expand(index, input, anchor);
    const Expansion::Result operand = expand(anchor.inputs[0]);
    if (!operand || !(operand->constant() >= 0)) continue;
    const double epsilon = operand->constant();
    const bool is_centred = operand->matches(variance() + epsilon);
    if (!is_centred && !operand->matches(mean_square() + epsilon)) continue;
    const Polynomial standard =
        (Polynomial::of(kInput) - (is_centred ? Polynomial::of(kMean) : 0)) * inverse_spread;
    for (const ValueId result : candidate_results(index, anchor)) {
      const Expansion::Result formula = expand(result);
      if (!formula || index.shape(result) != index.shape(input)) continue;
      if (const auto affine = Affine::between(standard, *formula))
        return norm_idiom(result, input, *affine, is_centred, epsilon);
    }
  }
  return std::nullopt;
}

}  // namespace shoal::detail
