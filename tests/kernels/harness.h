#pragma once

// Runs CPU kernels directly, without the engine, and compares them with plain loops in double precision.

#include <cstdint>
#include <limits>
#include <string>
#include <vector>

#include <gtest/gtest.h>

#include "graph/attributes.h"
#include "runtime/layout.h"

namespace shoal::test {

using Index = std::int64_t;
inline constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();
inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// Values in row-major order, and how a kernel is to find them in memory.
struct Tensor {
  detail::Layout layout;
  std::vector<double> values;

  /// Dense, and zero where `elements` ends early.
  explicit Tensor(const Shape& shape, DType dtype = DType::f32, std::vector<double> elements = {});

  [[nodiscard]] Index extent(int axis) const { return layout.shape[axis]; }
  [[nodiscard]] Index size() const { return std::ssize(values); }
  double& operator[](Index index) { return values[index]; }
  double operator[](Index index) const { return values[index]; }

  /// The same tensor at other strides. Along an axis of stride 0, every element becomes the last one.
  [[nodiscard]] Tensor strided(const Shape& strides) const;
};

/// Uniform in [-1, 1] and exact in f32. The values depend on the arguments alone.
Tensor random_floats(const Shape& shape, unsigned seed, DType dtype = DType::f32);
/// Uniform in [low, high].
Tensor random_integers(const Shape& shape, unsigned seed, DType dtype, Index low, Index high);

/// Whether the kernel gives `expected` within `tolerance` * max(1, |expected|) on every instruction set of
/// this processor, and the same bits on all with FMA, alone, on a team, in the finest tasks, and over each
/// input that it may overwrite. Every buffer ends at a page that cannot be touched, and outputs and scratch
/// memory start out as NaN.
::testing::AssertionResult computes(const std::string& op, const detail::Attributes& attributes,
                                    const std::vector<Tensor>& inputs, const std::vector<Tensor>& expected,
                                    double tolerance = 2e-5);

}  // namespace shoal::test
