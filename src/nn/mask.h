#pragma once

#include <string_view>

#include "shoal/array.h"

namespace shoal::nn {

/// The dtype in which values of `dtype` are summed: f32 at least.
inline DType sum_dtype(DType dtype) { return promote_types(dtype, DType::f32); }

/// A caller's optional mask over the leading axes of arrays of one shape.
class Mask {
 public:
  /// `dtype` is that of sums and counts. `mask` may be undefined, and then everything has weight 1.
  Mask(std::string_view caller, const Array& mask, Shape covered, DType dtype);

  /// `x` with zeros where the weight is 0. It selects, since a product would let NaN through.
  [[nodiscard]] Array keep(const Array& x) const;
  /// `keep(x)` times the weights.
  [[nodiscard]] Array weigh(const Array& x) const;
  /// The weight of all elements of the covered shape together.
  [[nodiscard]] Array count() const;

 private:
  [[nodiscard]] Array aligned_with(const Array& x) const;

  Array mask_;
  Shape covered_;
  DType dtype_;
};

}  // namespace shoal::nn
