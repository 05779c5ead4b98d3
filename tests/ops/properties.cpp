#include "ops/properties.h"

#include <cmath>
#include <optional>
#include <string>
#include <utility>

#include "shoal/core.h"

namespace shoal::test {
namespace {

using ::testing::AssertionFailure;
using ::testing::AssertionResult;
using ::testing::AssertionSuccess;

constexpr unsigned kBatch = 3;
// Keep cotangents and directions independent of the inputs, which take small seeds.
constexpr unsigned kCotangentSeed = 1000;
constexpr unsigned kDirectionSeed = 2000;

Arrays each(Arrays arrays, const std::function<Array(const Array&)>& change) {
  for (Array& x : arrays) x = change(x);
  return arrays;
}

Arrays to_arrays(const Tensors& tensors) {
  Arrays arrays;
  for (const Tensor& x : tensors) arrays.push_back(to_array(x));
  return arrays;
}

std::pair<Arrays, Arrays> cut(const Arrays& arrays, std::size_t count) {
  const auto middle = arrays.begin() + static_cast<std::ptrdiff_t>(count);
  return {Arrays(arrays.begin(), middle), Arrays(middle, arrays.end())};
}

Arrays joined(Arrays first, const Arrays& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

/// Entry i stacks entry i of every instance.
Arrays stack_instances(const std::function<Arrays(unsigned)>& instance, int axis = 0) {
  std::vector<Arrays> columns;
  for (unsigned row = 0; row < kBatch; ++row) {
    const Arrays arrays = instance(row);
    columns.resize(arrays.size());
    for (std::size_t i = 0; i < arrays.size(); ++i) columns[i].push_back(arrays[i]);
  }
  Arrays stacked;
  for (const Arrays& column : columns) stacked.push_back(stack(column, axis));
  return stacked;
}

double inner_product(const Tensor& a, const Tensor& b) {
  double total = 0;
  for (std::size_t i = 0; i < a.values.size(); ++i) total += a.values[i] * b.values[i];
  return total;
}

/// The derivative of sum(cotangents * function(inputs)) as input `which` moves along `direction`.
double central_difference(const Function& function, Arrays inputs, const Arrays& cotangents,
                          std::size_t which, const Tensor& direction) {
  constexpr double kStep = 1e-6;
  const Tensor origin = to_tensor(inputs[which]);
  const auto outputs_at = [&](double step) {
    Tensor moved = origin;
    for (std::size_t i = 0; i < moved.values.size(); ++i) moved.values[i] += step * direction.values[i];
    inputs[which] = to_array(moved);
    return function(inputs);
  };
  const Arrays above = outputs_at(kStep);
  const Arrays below = outputs_at(-kStep);
  double total = 0;
  for (std::size_t i = 0; i < above.size(); ++i) {
    if (is_floating(above[i].dtype())) {
      total += inner_product(to_tensor(cotangents[i]), to_tensor(above[i] - below[i]));
    }
  }
  return total / (2 * kStep);
}

/// `load(store(x))` is x.
struct View {
  const char* name;
  Array (*store)(const Array&);
  Array (*load)(const Array&);
};

Array reverse_axes(const Array& x) { return transpose(x); }
Array swap_last_axes(const Array& x) { return x.ndim() < 2 ? x : swapaxes(x, -1, -2); }
Array flip_last_axis(const Array& x) { return x.ndim() < 1 ? x : flip(x, -1); }
Array add_border(const Array& x) { return pad(x, {x.shape().size(), {1, 2}}, 1); }
Array remove_border(const Array& x) {
  Shape stops = x.shape();
  for (std::int64_t& stop : stops) stop -= 2;
  return slice(x, Shape(stops.size(), 1), stops);
}
Array interleave(const Array& x) { return stack({ones_like(x), x}, -1); }
Array deinterleave(const Array& x) { return squeeze(slice_in_dim(x, 1, 2, -1), -1); }

constexpr std::array<View, 5> kViews{{
    {"transposed", reverse_axes, reverse_axes},
    {"last axes swapped", swap_last_axes, swap_last_axes},
    {"sliced", add_border, remove_border},
    {"strided", interleave, deinterleave},
    {"flipped", flip_last_axis, flip_last_axis},
}};

}  // namespace

Subject make_subject(Function function, const std::vector<Operand>& operands, DType dtype) {
  return {std::move(function), [=](unsigned seed) { return to_arrays(draw(operands, dtype, seed)); }};
}

Subject gradient_of(const Subject& subject) {
  const Arrays example = subject.inputs(0);
  std::vector<Operand> cotangents;
  for (const Array& output : subject.function(example)) {
    cotangents.push_back(typed(output.dtype(), drawn(output.shape(), -1, 1)));
  }
  return {[function = subject.function, count = example.size()](const Arrays& arguments) {
            const auto [primals, output_cotangents] = cut(arguments, count);
            return std::get<0>(vjp(function, primals).second(output_cotangents));
          },
          [inputs = subject.inputs, cotangents](unsigned seed) {
            return joined(inputs(seed), to_arrays(draw(cotangents, DType::f64, kCotangentSeed + seed)));
          }};
}

Subject batch_of(const Subject& subject) {
  return {vmap(subject.function, {.axis_size = kBatch}), [inputs = subject.inputs](unsigned seed) {
            return stack_instances([&](unsigned row) { return inputs(seed * kBatch + row); });
          }};
}

AssertionResult all_match(const Arrays& actual, const Arrays& expected, Accuracy accuracy) {
  if (actual.size() != expected.size()) {
    return AssertionFailure() << actual.size() << " results, expected " << expected.size();
  }
  for (std::size_t i = 0; i < actual.size(); ++i) {
    AssertionResult result = matches(to_tensor(actual[i]), to_tensor(expected[i]), accuracy);
    if (!result) return result << ", in result " << i;
  }
  return AssertionSuccess();
}

AssertionResult gradient_matches_differences(const Subject& subject) {
  const Subject gradient = gradient_of(subject);
  const Arrays arguments = gradient.inputs(0);
  const Arrays gradients = gradient.function(arguments);
  const auto [inputs, cotangents] = cut(arguments, gradients.size());
  for (unsigned i = 0; i < inputs.size(); ++i) {
    if (gradients[i].dtype() != inputs[i].dtype() || gradients[i].shape() != inputs[i].shape()) {
      return AssertionFailure() << "gradient " << i << " does not have its input's dtype and shape";
    }
    if (inputs[i].dtype() != DType::f64) continue;
    const Tensor direction = draw({drawn(inputs[i].shape(), -1, 1)}, DType::f64, kDirectionSeed + i)[0];
    const Tensor computed = to_tensor(gradients[i]);
    const double slope = inner_product(computed, direction);
    const double expected = central_difference(subject.function, inputs, cotangents, i, direction);
    const double bound = 1e-6 * (1 + std::sqrt(inner_product(computed, computed)));
    if (!std::isfinite(slope) || !std::isfinite(expected) || std::abs(slope - expected) > bound) {
      return AssertionFailure() << "the slope for input " << i << " is " << slope << ", expected "
                                << expected;
    }
  }
  return AssertionSuccess();
}

AssertionResult matches_f64(const Subject& subject) {
  const Arrays inputs = subject.inputs(0);
  const Arrays actual = subject.function(inputs);
  Arrays expected = subject.function(
      each(inputs, [](const Array& x) { return is_floating(x.dtype()) ? astype(x, DType::f64) : x; }));
  for (std::size_t i = 0; i < expected.size(); ++i) expected[i] = astype(expected[i], actual[i].dtype());
  return all_match(actual, expected, Accuracy::summed);
}

AssertionResult vmap_matches_loop(const Subject& subject, Accuracy accuracy) {
  std::vector<Arrays> rows;
  for (unsigned row = 0; row < kBatch; ++row) rows.push_back(subject.inputs(row));
  const auto row_inputs = [&](unsigned row) { return rows[row]; };

  AssertionResult result =
      all_match(batch_of(subject).function(stack_instances(row_inputs)),
                stack_instances([&](unsigned row) { return subject.function(rows[row]); }), accuracy);
  if (!result) return result << ", with all inputs mapped";

  const Arrays along_last_axis = stack_instances(row_inputs, -1);
  for (std::size_t i = 0; i < along_last_axis.size(); ++i) {
    const auto of_one = [&](const Array& x) {
      Arrays inputs = rows[0];
      inputs[i] = x;
      return subject.function(inputs);
    };
    result = all_match(vmap(of_one, {.in_axes = {-1}})(along_last_axis[i]),
                       stack_instances([&](unsigned row) { return of_one(rows[row][i]); }), accuracy);
    if (!result) return result << ", with only input " << i << " mapped";
  }
  return result;
}

AssertionResult compiled_matches_unfused(const Subject& subject, Accuracy accuracy) {
  const auto compiled = jit(subject.function);
  for (unsigned call = 0; call < 2; ++call) {
    const Arrays inputs = subject.inputs(call);
    AssertionResult result = all_match(compiled(inputs), subject.function(inputs), accuracy);
    if (!result) return result << ", in call " << call << " of\n" << compiled.program_text(inputs);
  }
  return AssertionSuccess();
}

AssertionResult compiled_handles_views(const Subject& subject, Accuracy accuracy) {
  const Arrays inputs = subject.inputs(0);
  const Arrays expected = subject.function(inputs);
  for (const View& view : kViews) {
    const Function on_stored = [&](const Arrays& stored) {
      return subject.function(each(stored, view.load));
    };
    const auto compiled = jit(on_stored);
    const Arrays stored = each(inputs, view.store);
    AssertionResult result = all_match(compiled(stored), expected, accuracy);
    if (!result) return result << ", with operands " << view.name << " in\n" << compiled.program_text(stored);
  }
  return AssertionSuccess();
}

AssertionResult compiled_handles_donation(const Subject& subject, Accuracy accuracy) {
  const Arrays inputs = subject.inputs(0);
  const Arrays expected = subject.function(inputs);
  for (const std::size_t count : {inputs.size() / 2, inputs.size()}) {
    const auto compiled = jit(
        [&](const Arrays& donated, const Arrays& kept) { return subject.function(joined(donated, kept)); },
        {.donate_argnums = {0}});
    const auto [donated, kept] = cut(subject.inputs(0), count);
    const Arrays actual = compiled(donated, kept);
    AssertionResult result = all_match(actual, expected, accuracy);
    if (!result) return result << ", with " << count << " inputs donated";
    result = all_match(kept, cut(inputs, count).second, Accuracy::exact);
    if (!result) return result << ", among the inputs that were not donated";
  }
  return AssertionSuccess();
}

}  // namespace shoal::test
