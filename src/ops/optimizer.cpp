#include "ops/optimizer.h"

#include "ops/elementwise.h"

namespace shoal::detail {
namespace {

Array blend(const Attributes& attributes, const Array& average, const Array& x) {
  const double decay = attributes.number("decay");
  return decay * average + (1 - decay) * x;
}

const Op& kMovingAverage = define_elementwise(
    "moving_average", /*operands=*/2,
    [](const Attributes& attributes, const Arrays& x) { return blend(attributes, x[0], x[1]); });

const Op& kMovingSquare = define_elementwise(
    "moving_square", /*operands=*/2,
    [](const Attributes& attributes, const Arrays& x) { return blend(attributes, x[0], square(x[1])); });

const Op& kAdamStep =
    define_elementwise("adam_step", /*operands=*/6, [](const Attributes& attributes, const Arrays& x) {
      return x[3] * x[0] / (sqrt(x[1] * x[4]) + attributes.number("epsilon")) + x[5] * x[2];
    });

const Op& kSumOfSquares = define_op({
    .name = "sum_of_squares",
    .infer = [](const Attributes& /*attributes*/,
                const Types& inputs) { return Types{{inputs.at(0).dtype}}; },
    .accepts = takes_one,
    .decompose = [](const Attributes& /*attributes*/, const Arrays& x) { return Arrays{sum(square(x[0]))}; },
});

}  // namespace

Array moving_average(const Array& average, const Array& x, double decay) {
  return call(kMovingAverage, {{"decay", decay}}, promote_to_float({average, x}));
}

Array moving_square(const Array& average, const Array& x, double decay) {
  return call(kMovingSquare, {{"decay", decay}}, promote_to_float({average, x}));
}

Array adam_step(const Array& mean, const Array& square, const Array& weight, const Array& step_size,
                const Array& square_scale, double epsilon, const Array& decay) {
  return call(kAdamStep, {{"epsilon", epsilon}},
              promote_to_float({mean, square, weight, step_size, square_scale, decay}));
}

Array sum_of_squares(const Array& x) { return call(kSumOfSquares, {}, promote_to_float({x})); }

}  // namespace shoal::detail
