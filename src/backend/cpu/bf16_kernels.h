#pragma once

// The micro-kernels that multiply operands in bf16, and the choice among them.

#include <cstdint>
#include <span>
#include <string_view>

#include "backend/cpu/axis.h"

namespace shoal::detail::cpu {

/// A block of a GEMM whose operands are packed as bf16 dot products take them: each 32-bit word holds two
/// terms that are neighbours along the depth.
struct PairedBlock {
  /// Zeros follow the words of both operands, up to a multiple of this along the depth.
  static constexpr std::int64_t kDepthMultiple = 16;
  /// Memory with any content follows them, up to a multiple of this in rows and in columns.
  static constexpr std::int64_t kSideMultiple = 32;

  std::int64_t rows, columns;
  /// In words.
  std::int64_t depth;
  /// [rows, depth] and [depth, columns], with these distances between their rows.
  const float* a;
  std::int64_t a_stride;
  const float* b;
  std::int64_t b_stride;
  float* c;
  Axis c_rows;
  bool accumulate;
};

struct Bf16Kernel {
  std::string_view name;
  /// Whether the processor and the system offer its instructions.
  bool (*is_available)();
  /// Null for the GEMM's own micro-kernel, which uses the vectors of whichever instruction set is chosen.
  void (*multiply)(const PairedBlock& block);
};

inline constexpr Bf16Kernel kVectorBf16Kernel{"vectors", [] { return true; }, nullptr};

/// The first of `table` that is available, and gives the vector kernel's result for one product. A kernel
/// that gives another stands down, with a line on standard error. Without any, it is the vector kernel.
const Bf16Kernel& first_that_agrees(std::span<const Bf16Kernel> table);

/// That of this processor, chosen at the first call.
const Bf16Kernel& best_bf16_kernel();

/// Whether bf16 products are faster here than those in f32.
bool has_bf16_products();

}  // namespace shoal::detail::cpu
