#pragma once

#include <cstdint>

#include "backend/cpu/ranges.h"

namespace shoal::detail::cpu {

/// The blocks of a sum of rows start on multiples of this.
inline constexpr std::int64_t kRowsOfBlock = 32;

/// The first level of the tree in which `rows` rows of `width` elements are reduced. Within a block they are
/// combined one after another. A fused loop follows this too, and so gives the bits of `reduce_sum`.
inline Ranges blocks_of_rows(std::int64_t rows, std::int64_t width) {
  constexpr std::int64_t kElements = 8192;
  return {rows, std::clamp(kElements / std::max<std::int64_t>(width, 1), kRowsOfBlock, 2 * kRowsOfBlock),
          kRowsOfBlock};
}

/// Adds dense rows to `sums`, one after another.
void add_rows(const float* x, std::int64_t rows, std::int64_t width, float* sums);

/// Adds up `rows` rows of `width` elements, `stride` apart. Kernels merge their tasks' partial sums with it.
void sum_rows(const Team& team, const float* x, std::int64_t rows, std::int64_t stride, std::int64_t width,
              float* out);

}  // namespace shoal::detail::cpu
