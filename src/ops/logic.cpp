#include <limits>

#include "ops/elementwise.h"

namespace shoal {
namespace detail {
namespace {

const Op& define_comparison(const std::string& name) {
  return define_op({
      .name = name,
      .infer =
          [name](const Attributes& /*attributes*/, const Types& inputs) {
            check_one_dtype(name, inputs);
            return Types{with_shape({DType::boolean}, common_shape(name, inputs))};
          },
      .accepts = [](const Attributes& /*attributes*/, const Types& inputs) { return inputs.size() == 2; },
      .batch = batch_elementwise,
      .elementwise = true,
  });
}

const Op& kEqual = define_comparison("equal");
const Op& kNotEqual = define_comparison("not_equal");
const Op& kLess = define_comparison("less");
const Op& kLessEqual = define_comparison("less_equal");

const Op& kWhere = define_op({
    .name = "where",
    .infer =
        [](const Attributes& /*attributes*/, const Types& inputs) {
          const Types choices = part(inputs, 1);
          check_one_dtype("where", choices);
          return Types{with_shape(common_type(choices), common_shape("where", inputs))};
        },
    .accepts = [](const Attributes& /*attributes*/,
                  const Types& inputs) { return inputs.size() == 3 && inputs[0].dtype == DType::boolean; },
    .vjp =
        [](const Backward& b) {
          Arrays cotangents(3);
          if (b.wanted[1]) cotangents[1] = unbroadcast(where(b.x(0), b.g(), 0), b.x(1).shape());
          if (b.wanted[2]) cotangents[2] = unbroadcast(where(b.x(0), 0, b.g()), b.x(2).shape());
          return cotangents;
        },
    .batch = batch_elementwise,
    .elementwise = true,
});

const Op& kAnd = define_elementwise("bitwise_and", /*operands=*/2);
const Op& kOr = define_elementwise("bitwise_or", /*operands=*/2);
const Op& kXor = define_elementwise("bitwise_xor", /*operands=*/2);
const Op& kLeftShift = define_elementwise("left_shift", /*operands=*/2);
const Op& kRightShift = define_elementwise("right_shift", /*operands=*/2);

Array call_on_bits(const Op& op, const Arrays& operands) {
  if (is_floating(operands.front().dtype())) {
    fail("{}: the operands are {}, but have to be integers or booleans. Convert them with astype or bitcast.",
         op.name, name_of(operands.front().dtype()));
  }
  return call(op, {}, operands);
}

}  // namespace
}  // namespace detail

using namespace detail;

Array operator==(const Array& a, const Array& b) { return call(kEqual, {}, promote({a, b})); }
Array operator!=(const Array& a, const Array& b) { return call(kNotEqual, {}, promote({a, b})); }
Array operator<(const Array& a, const Array& b) { return call(kLess, {}, promote({a, b})); }
Array operator<=(const Array& a, const Array& b) { return call(kLessEqual, {}, promote({a, b})); }
Array operator>(const Array& a, const Array& b) { return b < a; }
Array operator>=(const Array& a, const Array& b) { return b <= a; }

Array where(const Array& condition, const Array& if_true, const Array& if_false) {
  return call(kWhere, {}, joined({astype(condition, DType::boolean)}, promote({if_true, if_false})));
}

Array isnan(const Array& x) { return call(kNotEqual, {}, {x, x}); }
Array isfinite(const Array& x) { return abs(x) < std::numeric_limits<double>::infinity(); }

Array operator&(const Array& a, const Array& b) { return call_on_bits(kAnd, promote({a, b})); }
Array operator|(const Array& a, const Array& b) { return call_on_bits(kOr, promote({a, b})); }
Array operator^(const Array& a, const Array& b) { return call_on_bits(kXor, promote({a, b})); }
Array operator~(const Array& x) { return x ^ convert(-1, x.dtype(), x.weakly_typed()); }
Array left_shift(const Array& x, const Array& count) {
  return call_on_bits(kLeftShift, promote_to_number({x, count}));
}
Array right_shift(const Array& x, const Array& count) {
  return call_on_bits(kRightShift, promote_to_number({x, count}));
}

}  // namespace shoal
