#pragma once

#include <cstdint>

#include "shoal/dtype.h"

namespace shoal::detail::cpu {

/// Where the elements along one axis of a matrix lie: evenly spaced, or at listed offsets.
class Axis {
 public:
  Axis(std::int64_t stride) : stride_(stride) {}
  explicit Axis(const std::int64_t* offsets) : offsets_(offsets) {}

  std::int64_t operator[](std::int64_t index) const {
    return offsets_ != nullptr ? offsets_[index] : index * stride_;
  }

  [[nodiscard]] std::int64_t stride() const { return stride_; }
  /// Null if the elements are evenly spaced.
  [[nodiscard]] const std::int64_t* offsets() const { return offsets_; }

 private:
  std::int64_t stride_ = 0;
  const std::int64_t* offsets_ = nullptr;
};

/// A general matrix multiplication: c[rows, columns] = a[rows, depth] x b[depth, columns], with all three
/// used where they lie.
///
/// With listed offsets, `a` can be the matrix of an image's windows without anyone building it.
struct GemmArgs {
  struct Left {
    const float* data;
    Axis rows;
    Axis depth;
  };
  struct Right {
    const void* data;
    Axis depth;
    std::int64_t column_stride = 1;
    /// Or bf16 or f16, which are widened as they are packed.
    DType dtype = DType::f32;
  };
  struct Result {
    float* data;
    Axis rows;
  };

  std::int64_t rows;
  std::int64_t columns;
  std::int64_t depth;
  Left a;
  Right b;
  Result c;
  /// Adds to `c` instead of replacing it.
  bool accumulate = false;
  /// Column j of `c` reads `a` j elements further on, as in a depthwise convolution. Needs listed `a.depth`.
  bool per_column = false;
  /// Each element of `a` and `b` holds two bf16 terms; see Bf16Pairs. Needs an evenly spaced `a.depth`.
  bool paired = false;
};

/// Runs on the calling thread. It leaves `thread_scratch` to the caller.
void gemm(const GemmArgs& args);

/// A dense `b` of this many columns is read where it lies.
std::int64_t gemm_panel_columns();

}  // namespace shoal::detail::cpu
