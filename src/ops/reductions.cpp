#include <algorithm>
#include <numeric>

#include "base/numeric.h"
#include "ops/promotion.h"
#include "ops/rules.h"

namespace shoal {
namespace detail {
namespace {

Shape with_ones_at(Shape shape, const Shape& axes) {
  for (const std::int64_t axis : axes) shape[axis] = 1;
  return shape;
}

Shape without(Shape shape, const Shape& axes) {
  for (auto axis = axes.rbegin(); axis != axes.rend(); ++axis) shape.erase(shape.begin() + *axis);
  return shape;
}

/// The output or its cotangent, with the reduced axes back at extent 1.
Array kept(const Backward& b, const Array& reduced) {
  return reshape(reduced, with_ones_at(b.x().shape(), b.attributes.integers("axes")));
}

Arrays extreme_vjp(const Backward& b) {
  const Array chosen = astype(b.x() == kept(b, b.y()), b.x().dtype());
  return {chosen * kept(b, b.g() / sum(chosen, as_axes(b.attributes.integers("axes"))))};
}

/// Kernels reduce one run of adjacent axes at a time.
Arrays reduce_by_runs(const Op& op, const Attributes& attributes, const Array& x) {
  const Shape& axes = attributes.integers("axes");
  std::size_t last_run = axes.size() - 1;
  while (last_run > 0 && axes[last_run - 1] + 1 == axes[last_run]) --last_run;
  if (last_run == 0)
    fail("{}: there is no kernel for {}. Convert it with astype.", op.name, to_string(type_of(x)));
  return apply_op(op, {{"axes", part(axes, 0, last_run)}}, {call(op, {{"axes", part(axes, last_run)}}, {x})});
}

/// A tree of multiplications, whose derivatives of any order are right where a factor is zero.
Arrays multiply_pairwise(const Attributes& attributes, const Arrays& inputs) {
  const Shape& axes = attributes.integers("axes");
  Array x = inputs[0];
  const Shape reduced = without(x.shape(), axes);
  if (x.size() == 0) return {ones(reduced, x.dtype())};
  for (const int axis : as_axes(axes).values) {
    while (x.shape(axis) > 1) {
      const std::int64_t half = x.shape(axis) / 2;
      const Arrays parts = split_sizes(x, {half, half, x.shape(axis) % 2}, axis);
      x = concatenate({parts[0] * parts[1], parts[2]}, axis);
    }
  }
  return {reshape(x, reduced)};
}

const Op& define_reduction(const std::string& name, Arrays (*vjp)(const Backward&),
                           std::function<Arrays(const Attributes&, const Arrays&)> decompose = {}) {
  if (!decompose) {
    decompose = [name](const Attributes& attributes, const Arrays& inputs) {
      return reduce_by_runs(find_op(name), attributes, inputs[0]);
    };
  }
  return define_op({
      .name = name,
      .infer =
          [](const Attributes& attributes, const Types& inputs) {
            return Types{with_shape(inputs.at(0), without(inputs[0].shape, attributes.integers("axes")))};
          },
      .accepts =
          [](const Attributes& attributes, const Types& inputs) {
            const Shape& axes = attributes.integers("axes");
            return inputs.size() == 1 && !axes.empty() && are_axes(axes, inputs[0].rank());
          },
      .vjp = vjp,
      .batch =
          [](const Batching& call) {
            return all_mapped(
                apply_op(call.op, {{"axes", shifted(call.attributes.integers("axes"))}}, call.inputs));
          },
      .decompose = std::move(decompose),
  });
}

const Op& kSum = define_reduction(
    "reduce_sum", [](const Backward& b) { return Arrays{broadcast_to(kept(b, b.g()), b.x().shape())}; });
const Op& kProd = define_reduction("reduce_prod", nullptr, multiply_pairwise);
const Op& kMax = define_reduction("reduce_max", extreme_vjp);
const Op& kMin = define_reduction("reduce_min", extreme_vjp);

const Op& kCumsum = define_op({
    .name = "cumsum",
    .infer = [](const Attributes& /*attributes*/, const Types& inputs) { return inputs; },
    .accepts = takes_one_with_axis,
    .vjp =
        [](const Backward& b) {
          return Arrays{
              cumsum(b.g(), static_cast<int>(b.attributes.integer("axis")), !b.attributes.flag("reverse"))};
        },
    .batch = batch_with_axis,
});

Axes all_axes(const Array& x) {
  std::vector<int> axes(x.ndim());
  std::iota(axes.begin(), axes.end(), 0);
  return axes;
}

Array summable(const Array& x) {
  if (x.dtype() == DType::boolean) return astype(x, DType::i32);
  return x.dtype() == DType::u8 ? astype(x, DType::u32) : x;
}

/// How many elements go into each result.
std::int64_t reduced_count(std::string_view caller, const Array& x, const Axes& axes) {
  std::int64_t count = 1;
  for (const std::int64_t axis : resolve_axes(caller, axes, x.ndim())) count *= x.shape()[axis];
  return count;
}

Array reduce(std::string_view caller, const Op& op, const Array& x, const Axes& axes, bool keepdims) {
  const Shape resolved = resolve_axes(caller, axes, x.ndim());
  const Shape shape = keepdims ? with_ones_at(x.shape(), resolved) : without(x.shape(), resolved);
  return reshape(reduced_count(caller, x, axes) == 1 ? x : call(op, {{"axes", resolved}}, {x}), shape);
}

Array extreme(std::string_view caller, const Op& op, const Array& x, const Axes& axes, bool keepdims) {
  if (reduced_count(caller, x, axes) == 0) {
    fail("{}: {} is empty along the reduced axes, so there is no such value. Check for empty arrays first.",
         caller, to_string(x.shape()));
  }
  return reduce(caller, op, x, axes, keepdims);
}

/// Applies `function` to `x` as a float of at least 32 bits, and gives the result in the float that x
/// promotes to.
template <class Function>
Array in_full_precision(const Array& x, const Function& function) {
  const Array real = promote_to_float({x}).front();
  return is_half(real.dtype()) ? astype(function(astype(real, DType::f32)), real.dtype()) : function(real);
}

}  // namespace
}  // namespace detail

using namespace detail;

Array sum(const Array& x) { return sum(x, all_axes(x)); }
Array prod(const Array& x) { return prod(x, all_axes(x)); }
Array mean(const Array& x) { return mean(x, all_axes(x)); }
Array var(const Array& x) { return var(x, all_axes(x)); }
Array max(const Array& x) { return max(x, all_axes(x)); }
Array min(const Array& x) { return min(x, all_axes(x)); }
Array any(const Array& x) { return any(x, all_axes(x)); }
Array all(const Array& x) { return all(x, all_axes(x)); }

Array sum(const Array& x, const Axes& axes, bool keepdims) {
  return reduce("sum", kSum, summable(x), axes, keepdims);
}
Array prod(const Array& x, const Axes& axes, bool keepdims) {
  return reduce("prod", kProd, summable(x), axes, keepdims);
}
Array max(const Array& x, const Axes& axes, bool keepdims) { return extreme("max", kMax, x, axes, keepdims); }
Array min(const Array& x, const Axes& axes, bool keepdims) { return extreme("min", kMin, x, axes, keepdims); }

Array mean(const Array& x, const Axes& axes, bool keepdims) {
  const auto count = static_cast<double>(reduced_count("mean", x, axes));
  return in_full_precision(x, [&](const Array& real) { return sum(real, axes, keepdims) / count; });
}

Array var(const Array& x, const Axes& axes, bool keepdims) {
  resolve_axes("var", axes, x.ndim());
  return in_full_precision(
      x, [&](const Array& real) { return mean(square(real - mean(real, axes, true)), axes, keepdims); });
}

Array any(const Array& x, const Axes& axes, bool keepdims) {
  const Array flags = astype(x, DType::boolean);
  return x.size() == 0 ? reduce("any", kSum, summable(flags), axes, keepdims) > 0
                       : reduce("any", kMax, flags, axes, keepdims);
}

Array all(const Array& x, const Axes& axes, bool keepdims) {
  return ~any(~astype(x, DType::boolean), axes, keepdims);
}

Array logsumexp(const Array& x, const Axes& axes, bool keepdims) {
  resolve_axes("logsumexp", axes, x.ndim());
  return in_full_precision(x, [&](const Array& real) {
    if (real.size() == 0) return log(sum(real, axes, keepdims));
    const Array peak = max(stop_gradient(real), axes, true);
    const Array shift = where(isfinite(peak), peak, 0);
    const Array total = sum(exp(real - shift), axes, keepdims);
    return log(total) + reshape(shift, total.shape());
  });
}

Array softmax(const Array& x, int axis) {
  resolve_axis("softmax", axis, x.ndim());
  return in_full_precision(x, [&](const Array& real) {
    if (real.size() == 0) return real;
    const Array weights = exp(real - max(stop_gradient(real), axis, true));
    return weights / sum(weights, axis, true);
  });
}

Array log_softmax(const Array& x, int axis) {
  resolve_axis("log_softmax", axis, x.ndim());
  return in_full_precision(x, [&](const Array& real) {
    if (real.size() == 0) return real;
    const Array shifted = real - max(stop_gradient(real), axis, true);
    return shifted - log(sum(exp(shifted), axis, true));
  });
}

Array cumsum(const Array& x, int axis, bool reverse) {
  const std::int64_t along = resolve_axis("cumsum", axis, x.ndim());
  return call(kCumsum, {{"axis", along}, {"reverse", reverse}}, {summable(x)});
}

}  // namespace shoal
