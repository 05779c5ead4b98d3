#pragma once

#include <cstdint>

#include "backend/cpu/axis.h"
#include "backend/cpu/bf16_kernels.h"
#include "shoal/dtype.h"

namespace shoal::detail::cpu {

/// A general matrix multiplication: c[rows, columns] = a[rows, depth] x b[depth, columns], with all three
/// used where they lie.
///
/// With listed offsets, `a` can be the matrix of an image's windows without anyone building it.
///
/// Each element is summed in an order that follows from `depth` alone. So its bits depend neither on the
/// other rows and columns, nor on the layouts, nor on the instruction set.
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
    /// Where the `b` of the caller's next product starts, if it has the same strides. It is only prefetched.
    const void* next = nullptr;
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
  /// If it is given, both operands are rounded to bf16 as they are packed, and this multiplies them.
  const Bf16Kernel* in_bf16 = nullptr;
};

/// Runs on the calling thread. It leaves `thread_scratch` to the caller.
void gemm(const GemmArgs& args);

/// Whether `accumulate` gives the bits of adding `c` to the finished product, which it does if each element
/// is one sum that starts at zero.
bool accumulates_last(std::int64_t depth, const Bf16Kernel* in_bf16);

/// The sum of the products of two dense vectors, in an order of its own.
float dot_product(const float* a, const float* b, std::int64_t count);

/// Whether the chosen instruction set has a dot product of bf16 pairs.
bool has_bf16_vectors();

/// A dense `b` of this many columns is read where it lies.
std::int64_t gemm_panel_columns();

}  // namespace shoal::detail::cpu
