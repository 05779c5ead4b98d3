#pragma once

// Arrays of doubles on the host. References compute on these, so they share no code with the library.

#include <cstdint>
#include <functional>
#include <optional>
#include <random>
#include <vector>

#include <gtest/gtest.h>

#include "shoal/array.h"

namespace shoal::test {

using Index = std::vector<std::int64_t>;
using Element = std::function<double(const Index&)>;

struct Tensor {
  /// The element at `index`. It broadcasts: extra leading axes and axes of extent 1 are ignored.
  double operator()(const Index& index) const { return values.at(offset(index)); }
  double& operator()(const Index& index) { return values.at(offset(index)); }
  [[nodiscard]] std::size_t offset(const Index& index) const;
  [[nodiscard]] int ndim() const { return static_cast<int>(shape.size()); }

  Shape shape;
  std::vector<double> values;
  DType dtype = DType::f64;
};
using Tensors = std::vector<Tensor>;

/// Visits the indices of `shape` in row-major order.
void for_each_index(const Shape& shape, const std::function<void(const Index&)>& visit);
Tensor tabulate(const Shape& shape, const Element& element);
double sum_over(const Shape& shape, const Element& element);
/// Nothing if the shapes do not broadcast.
std::optional<Shape> common_shape(const Shape& a, const Shape& b);

/// `index` with the entry at `axis` replaced by `entries`.
Index spliced(Index index, int axis, const Index& entries);

/// The nearest values that `dtype` holds. Integers wrap around.
Tensor rounded_to(Tensor x, DType dtype);
Array to_array(const Tensor& x);
Tensor to_tensor(const Array& x);

/// How to make one input of an op.
struct Operand {
  Shape shape;
  double low = 0, high = 0;
  /// Used instead of random values if there are any.
  std::vector<double> values{};
  /// The dtype under test when left out.
  std::optional<DType> dtype{};
};

/// Uniform in [low, high], as far as the dtype reaches.
inline Operand drawn(const Shape& shape, double low = -3, double high = 3) { return {shape, low, high}; }
inline Operand listed(const Shape& shape, const std::vector<double>& values) {
  return {.shape = shape, .values = values};
}
inline Operand typed(DType dtype, Operand operand) {
  operand.dtype = dtype;
  return operand;
}

/// Each seed gives other values. Listed ones are rotated by it, so seed 0 gives them as they are.
Tensors draw(const std::vector<Operand>& operands, DType dtype, unsigned seed);

/// How far a floating-point result may be from the expected one. Other dtypes are always exact.
enum class Accuracy : std::uint8_t {
  /// Not at all, the sign of zero included. Any NaN matches any other.
  exact,
  /// A few units in the last place of each element.
  rounded,
  /// Errors are relative to the largest element, since terms cancel.
  summed,
  /// As `summed`, and the order of the terms may depend on the layout that the compiler picks.
  contracted,
};

::testing::AssertionResult matches(const Tensor& actual, const Tensor& expected, Accuracy accuracy);

}  // namespace shoal::test
