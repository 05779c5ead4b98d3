#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/table.h"
#include "shoal/math.h"

namespace shoal::test {
namespace {

using enum Accuracy;
using Line = std::vector<double>;
using Fold = double (*)(const Line&);
using LineMap = std::function<Line(const Line&)>;

// Rows of five: with NaN, with infinities, with ties, and with nothing finite.
const Operand kSpecialRows =
    listed({5, 5}, {1, kNan, 3, kNan, -1, 2,  kInf, -1,    0,     1,     -kInf, 2,    0.5,
                    1, -3,   2, -1,   2,  -1, 2,    -kInf, -kInf, -kInf, -kInf, -kInf});

DType sum_type(DType dtype) {
  if (dtype == DType::boolean) return DType::i32;
  return dtype == DType::u8 ? DType::u32 : dtype;
}

double total(const Line& x) { return std::accumulate(x.begin(), x.end(), 0.0); }
double product(const Line& x) { return std::accumulate(x.begin(), x.end(), 1.0, std::multiplies()); }
double average(const Line& x) { return total(x) / static_cast<double>(x.size()); }
double any_set(const Line& x) { return std::ranges::count(x, 0.0) < std::ssize(x) ? 1 : 0; }
double all_set(const Line& x) { return std::ranges::count(x, 0.0) == 0 ? 1 : 0; }

Line changed(Line x, const std::function<double(double)>& change) {
  for (double& value : x) value = change(value);
  return x;
}

double variance(const Line& x) {
  return average(changed(x, [centre = average(x)](double value) { return std::pow(value - centre, 2); }));
}

double position_of_largest(const Line& x) {
  std::size_t best = 0;
  for (std::size_t i = 1; i < x.size() && !std::isnan(x[best]); ++i) {
    if (std::isnan(x[i]) || x[i] > x[best]) best = i;
  }
  return static_cast<double>(best);
}
double position_of_smallest(const Line& x) { return position_of_largest(changed(x, std::negate())); }
double largest(const Line& x) { return x[static_cast<std::size_t>(position_of_largest(x))]; }
double smallest(const Line& x) { return x[static_cast<std::size_t>(position_of_smallest(x))]; }

double log_sum_exp(const Line& x) {
  const double shift = std::isfinite(largest(x)) ? largest(x) : 0;
  return shift + std::log(total(changed(x, [&](double value) { return std::exp(value - shift); })));
}

Line log_probabilities(const Line& x) {
  const Line shifted = changed(x, [top = largest(x)](double value) { return value - top; });
  return changed(shifted, [norm = log_sum_exp(shifted)](double value) { return value - norm; });
}
Line probabilities(const Line& x) {
  return changed(log_probabilities(x), [](double value) { return std::exp(value); });
}

Line running_total(Line x) {
  std::partial_sum(x.begin(), x.end(), x.begin());
  return x;
}
Line running_total_from_end(Line x) {
  std::partial_sum(x.rbegin(), x.rend(), x.rbegin());
  return x;
}

/// The positions, or the values, of the first `count` elements in stable order. NaN is the largest value.
LineMap ranked(bool descending, bool positions, std::size_t count = SIZE_MAX) {
  return [=](const Line& x) {
    const auto less = [](double a, double b) { return a < b || (std::isnan(b) && !std::isnan(a)); };
    std::vector<std::size_t> order(x.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, [&](std::size_t a, std::size_t b) {
      return descending ? less(x[b], x[a]) : less(x[a], x[b]);
    });
    order.resize(std::min(count, order.size()));
    Line result;
    for (const std::size_t i : order) result.push_back(positions ? static_cast<double>(i) : x[i]);
    return result;
  };
}

Reference reduced(Fold fold, const std::vector<int>& axes, bool keepdims = false) {
  return [=](Host x) {
    Tensor result{x[0].shape, {}};
    for (const int axis : axes) result.shape[axis] = 1;
    std::vector<Line> lines(element_count(result.shape));
    for_each_index(x[0].shape, [&](At i) { lines[result.offset(i)].push_back(x[0](i)); });
    for (const Line& line : lines) result.values.push_back(fold(line));
    for (auto axis = axes.rbegin(); !keepdims && axis != axes.rend(); ++axis) {
      result.shape = spliced(result.shape, *axis, {});
    }
    return result;
  };
}

/// Maps each line along `axis` to one of `extent` elements, or of as many as it had.
Reference along(int axis, const LineMap& map, std::optional<std::int64_t> extent = {}) {
  return [=](Host x) {
    const Shape shape = spliced(x[0].shape, axis, {extent.value_or(x[0].shape[axis])});
    Tensor result{shape, Line(element_count(shape))};
    for_each_index(spliced(shape, axis, {1}), [&](At i) {
      const auto on_line = [&](At k) { return spliced(i, axis, k); };
      const Line line = map(tabulate({x[0].shape[axis]}, [&](At k) { return x[0](on_line(k)); }).values);
      for_each_index({shape[axis]}, [&](At k) { result(on_line(k)) = line[k[0]]; });
    });
    return result;
  };
}

struct Reduction {
  std::string name;
  Array (*whole)(const Array&);
  Array (*partial)(const Array&, const Axes&, bool);
  Fold fold;
  DTypes dtypes;
  Accuracy accuracy;
  ResultType result;
  bool takes_empty = true;
  double low = -3, high = 3;
};

/// Kernels differ by where the reduced axes are, so each reduction runs in every arrangement.
void add_arrangements(Table& table, const Reduction& r) {
  const auto add = [&](const char* name, const DTypes& dtypes, const Operand& x, const std::vector<int>& axes,
                       bool keepdims = false) {
    table.push_back({r.name + name,
                     dtypes,
                     {x},
                     [=](In in) { return r.partial(in[0], axes, keepdims); },
                     reduced(r.fold, axes, keepdims),
                     r.accuracy,
                     r.result});
  };
  const auto of = [&](const Shape& shape) { return drawn(shape, r.low, r.high); };
  add("_last", r.dtypes, of({5, 19}), {1});
  add("_first", r.dtypes, of({5, 19}), {0}, true);
  add("_middle", kF32, of({3, 5, 7}), {1});
  add("_outer", kF32, of({3, 5, 4}), {0, 2}, true);
  add("_no_axes", kF32, of({3}), {});
  add("_no_rows", kF32, of({0, 3}), {1});
  add("_special", kFloats, kSpecialRows, {1});
  add("_special_first", kF32, kSpecialRows, {0});
  if (r.takes_empty) add("_of_nothing", {DType::i32}, of({3, 0}), {1});
  if (r.whole != nullptr) {
    table.push_back({r.name,
                     r.dtypes,
                     {of({3, 5})},
                     [=](In x) { return r.whole(x[0]); },
                     reduced(r.fold, {0, 1}),
                     r.accuracy,
                     r.result});
  }
}

void add_fold_cases(Table& table) {
  const std::vector<Reduction> reductions{
      {"sum", sum, sum, total, kAll, summed, sum_type},
      {"prod", prod, prod, product, kAll, summed, sum_type, true, -1.5, 2},
      {"mean", mean, mean, average, kAll, summed, float_type},
      {"var", var, var, variance, kAll, summed, float_type},
      {"max", max, max, largest, kAll, exact, same_type, false},
      {"min", min, min, smallest, kAll, exact, same_type, false},
      {"any", any, any, any_set, kAll, exact, always(DType::boolean), true, -0.5, 1},
      {"all", all, all, all_set, kAll, exact, always(DType::boolean)},
      {"logsumexp", nullptr, logsumexp, log_sum_exp, kNumbers, summed, float_type, false},
  };
  for (const Reduction& reduction : reductions) add_arrangements(table, reduction);

  const Operand ties = listed({2, 4}, {1, 3, 3, 1, 2, 2, 2, 2});
  const auto share_of = [](Fold extreme) {
    return along(1, [=](const Line& x) {
      const double share = 1.0 / static_cast<double>(std::ranges::count(x, extreme(x)));
      return changed(x, [&](double value) { return value == extreme(x) ? share : 0; });
    });
  };
  table.insert(
      table.end(),
      {
          {"sum_negative_axes",
           kF32,
           {drawn({3, 4, 5})},
           [](In x) { return sum(x[0], {-1, -3}); },
           reduced(total, {0, 2}),
           summed},
          {"sum_scalar",
           kAll,
           {drawn({})},
           [](In x) { return sum(x[0]); },
           reduced(total, {}),
           summed,
           sum_type},
          {"sum_empty", kFloats, {drawn({0, 3})}, [](In x) { return sum(x[0], 0); }, reduced(total, {0})},
          // A 16-bit accumulator would stop growing long before the end.
          {"sum_long",
           kFloats,
           {drawn({9001}, 0, 1)},
           [](In x) { return sum(x[0]); },
           reduced(total, {0}),
           summed},
          {"mean_long",
           kFloats,
           {drawn({9001}, 10, 20)},
           [](In x) { return mean(x[0]); },
           reduced(average, {0}),
           summed},
          {"sum_large_first",
           kF32,
           {drawn({1031, 37})},
           [](In x) { return sum(x[0], 0); },
           reduced(total, {0}),
           summed},
          {"sum_large_last",
           kF32,
           {drawn({37, 1031})},
           [](In x) { return sum(x[0], 1); },
           reduced(total, {1}),
           summed},
          {"max_long",
           kF32,
           {drawn({40001}, -900, -1)},
           [](In x) { return max(x[0]); },
           reduced(largest, {0})},
          {"var_far_from_zero",
           kF32,
           {listed({4}, {10001, 10002, 10003, 10006})},
           [](In x) { return var(x[0]); },
           reduced(variance, {0}),
           summed},
          {"logsumexp_far_from_zero",
           kWideFloats,
           {listed({2, 2}, {1000, 999, -1000, -999})},
           [](In x) { return logsumexp(x[0], 1); },
           reduced(log_sum_exp, {1}),
           summed},
          {"max_gradient_ties",
           kFloats,
           {ties},
           first_gradient([](In x) { return max(x[0], 1); }),
           share_of(largest),
           rounded},
          {"min_gradient_ties",
           kFloats,
           {ties},
           first_gradient([](In x) { return min(x[0], 1); }),
           share_of(smallest),
           rounded},
          {"prod_gradient_zeros",
           kFloats,
           {listed({2, 3}, {2, 0, 3, 0, 5, 0})},
           first_gradient([](In x) { return prod(x[0], 1); }),
           along(1, [](const Line& x) { return Line{x[1] * x[2], x[0] * x[2], x[0] * x[1]}; }),
           rounded},
      });
}

void add_line_cases(Table& table) {
  const auto add =
      [&](const std::string& name, const DTypes& dtypes, const std::function<Array(const Array&, int)>& op,
          const std::function<Reference(int)>& reference, Accuracy accuracy, const ResultType& result) {
        const auto on = [&](int axis) { return [=](In x) { return op(x[0], axis); }; };
        table.insert(table.end(),
                     {
                         {name, dtypes, {drawn({5, 19})}, on(-1), reference(1), accuracy, result},
                         {name + "_middle", kF32, {drawn({3, 5, 7})}, on(1), reference(1), accuracy, result},
                         {name + "_first", kF32, {drawn({6, 17})}, on(0), reference(0), accuracy, result},
                         {name + "_long", kF32, {drawn({3, 1031})}, on(1), reference(1), accuracy, result},
                         {name + "_single", kF32, {drawn({3, 1})}, on(1), reference(1), accuracy, result},
                         {name + "_no_rows", kF32, {drawn({0, 3})}, on(1), reference(1), accuracy, result},
                         {name + "_special", kFloats, {kSpecialRows}, on(1), reference(1), accuracy, result},
                     });
      };
  const auto lines = [](const LineMap& map) { return [=](int axis) { return along(axis, map); }; };
  const auto folds = [](Fold fold) { return [=](int axis) { return reduced(fold, {axis}); }; };
  add("softmax", kFloats, softmax, lines(probabilities), summed, same_type);
  add("log_softmax", kFloats, log_softmax, lines(log_probabilities), summed, same_type);
  add(
      "cumsum", kAll, [](const Array& x, int axis) { return cumsum(x, axis); }, lines(running_total), summed,
      sum_type);
  add(
      "cumsum_reverse", kAll, [](const Array& x, int axis) { return cumsum(x, axis, true); },
      lines(running_total_from_end), summed, sum_type);
  add("argmax", kAll, argmax, folds(position_of_largest), exact, always(DType::i32));
  add("argmin", kAll, argmin, folds(position_of_smallest), exact, always(DType::i32));
  add("sort", kAll, sort, lines(ranked(false, false)), exact, same_type);
  add("argsort", kAll, argsort, lines(ranked(false, true)), exact, always(DType::i32));

  const auto add_top = [&](const std::string& name, const DTypes& dtypes, const Operand& x, std::int64_t k) {
    const int last = static_cast<int>(x.shape.size()) - 1;
    table.insert(table.end(), {
                                  {name + "_values",
                                   dtypes,
                                   {x},
                                   [=](In in) { return top_k(in[0], k).values; },
                                   along(last, ranked(true, false, k), k)},
                                  {name + "_indices",
                                   dtypes,
                                   {x},
                                   [=](In in) { return top_k(in[0], k).indices; },
                                   along(last, ranked(true, true, k), k),
                                   exact,
                                   always(DType::i32)},
                              });
  };
  add_top("top_k", kNumbers, drawn({2, 3, 19}), 4);
  add_top("top_k_all", kF32, drawn({7}), 7);
  add_top("top_k_none", kF32, drawn({2, 7}), 0);
  add_top("top_k_special", kFloats, kSpecialRows, 3);
  add_top("top_k_extremes", kIntegers, listed({5}, {0, -2147483648.0, 2147483647, -1, 1}), 5);

  table.insert(table.end(), {
                                {"softmax_far_from_zero",
                                 kFloats,
                                 {listed({2, 2}, {1000, 996, -1000, -996})},
                                 [](In x) { return softmax(x[0]); },
                                 along(1, probabilities),
                                 summed},
                                {"softmax_empty",
                                 kF32,
                                 {drawn({3, 0})},
                                 [](In x) { return softmax(log_softmax(x[0])); },
                                 [](Host x) { return x[0]; }},
                                {"cumsum_empty",
                                 kF32,
                                 {drawn({3, 0})},
                                 [](In x) { return cumsum(x[0], 1); },
                                 along(1, running_total)},
                                {"argsort_signed_zeros",
                                 kFloats,
                                 {listed({4}, {0.0, -0.0, 0.0, -1})},
                                 [](In x) { return argsort(x[0]); },
                                 along(0, ranked(false, true)),
                                 exact,
                                 always(DType::i32)},
                            });
}

}  // namespace

void add_reduction_cases(Table& table) {
  add_fold_cases(table);
  add_line_cases(table);
}

}  // namespace shoal::test
