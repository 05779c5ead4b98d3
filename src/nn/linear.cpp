// The layers that multiply by a weight, and how weights are first drawn.

#include <cmath>

#include "base/fail.h"
#include "nn/checks.h"
#include "shoal/manipulation.h"
#include "shoal/math.h"
#include "shoal/nn.h"
#include "shoal/random.h"

namespace shoal::nn {
namespace {

Initializer fan_in_normal(double gain) {
  return [gain](const Array& key, const Shape& shape) {
    const std::int64_t fan_in = shape.empty() ? 1 : element_count(Shape(shape.begin(), shape.end() - 1));
    return normal(std::sqrt(gain / static_cast<double>(fan_in)))(key, shape);
  };
}

Array first_bias(const Array& weight, const WeightOptions& options) {
  return options.bias ? zeros({weight.shape(-1)}, weight.dtype()) : Array();
}

Array add_bias(const Array& x, const Array& bias) { return bias.defined() ? x + bias : x; }

}  // namespace

Initializer normal(double deviation) {
  return [deviation](const Array& key, const Shape& shape) { return random::normal(key, shape) * deviation; };
}

Initializer lecun_normal() { return fan_in_normal(1); }
Initializer he_normal() { return fan_in_normal(2); }

Dense Dense::init(const Array& key, std::int64_t inputs, std::int64_t outputs, const WeightOptions& weights) {
  check_size("Dense", "inputs", inputs);
  check_size("Dense", "outputs", outputs);
  const Array drawn = weights.initializer(key, {inputs, outputs});
  return {.weight = drawn, .bias = first_bias(drawn, weights)};
}

Array Dense::operator()(const Array& x) const {
  check_features("Dense", x, weight.shape(0));
  const Array y = add_bias(matmul(x, weight), bias);
  return lora ? y + astype(matmul(matmul(x, lora->a) * lora->scale, lora->b), y.dtype()) : y;
}

Conv Conv::init(const Array& key, std::int64_t inputs, std::int64_t outputs, const Shape& window,
                const ConvOptions& options, const WeightOptions& weights) {
  check_size("Conv", "inputs", inputs);
  check_size("Conv", "outputs", outputs);
  check_size("Conv", "groups", options.groups);
  if (window.size() != 1 && window.size() != 2) {
    detail::fail("Conv: the window is {}. Give one extent for 1-D, or two for 2-D.", to_string(window));
  }
  for (const std::int64_t extent : window) check_size("Conv", "an extent of the window", extent);
  if (inputs % options.groups != 0 || outputs % options.groups != 0) {
    detail::fail("Conv: {} inputs and {} outputs do not split into {} groups. Choose a divisor of both.",
                 inputs, outputs, options.groups);
  }
  Shape shape = window;
  shape.push_back(inputs / options.groups);
  shape.push_back(outputs);
  const Array drawn = weights.initializer(key, shape);
  return {.weight = drawn, .bias = first_bias(drawn, weights), .options = options};
}

Array Conv::operator()(const Array& x) const {
  return add_bias(weight.ndim() == 3 ? conv1d(x, weight, options) : conv2d(x, weight, options), bias);
}

Embedding Embedding::init(const Array& key, std::int64_t count, std::int64_t width,
                          const Initializer& initializer) {
  check_size("Embedding", "count", count);
  check_size("Embedding", "width", width);
  return {.table = initializer(key, {count, width})};
}

Array Embedding::operator()(const Array& ids) const { return take(table, ids); }

Array Embedding::attend(const Array& x) const {
  check_features("Embedding::attend", x, table.shape(1));
  return matmul(x, transpose(table));
}

}  // namespace shoal::nn
