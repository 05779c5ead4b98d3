#pragma once

// The micro-kernel for matrix units with eight tile registers, as Intel's AMX has. It is written over a class
// with the four instructions, so that it runs on an emulation of them too.

#include <algorithm>
#include <array>
#include <cstdint>

#include "backend/cpu/bf16_kernels.h"

namespace shoal::detail::cpu {

/// A tile has this many rows of this many 32-bit words.
inline constexpr std::int64_t kTileSide = 16;

/// Tiles 0 to 3 hold a square of sums, 4 and 5 its rows of `a`, and 6 and 7 its columns of `b`. So each load
/// serves two products.
template <class Tiles>
void multiply_tiles(Tiles& tiles, const PairedBlock& block) {
  constexpr std::int64_t kSide = 2 * kTileSide;
  static_assert(kSide == PairedBlock::kSideMultiple && kTileSide == PairedBlock::kDepthMultiple);
  alignas(64) std::array<float, kSide * kSide> sums;
  for (std::int64_t row = 0; row < block.rows; row += kSide) {
    for (std::int64_t column = 0; column < block.columns; column += kSide) {
      tiles.template zero<0>();
      tiles.template zero<1>();
      tiles.template zero<2>();
      tiles.template zero<3>();
      for (std::int64_t step = 0; step < block.depth; step += kTileSide) {
        const float* const a = block.a + row * block.a_stride + step;
        const float* const b = block.b + step * block.b_stride + column;
        tiles.template load<4>(a, block.a_stride);
        tiles.template load<6>(b, block.b_stride);
        tiles.template add_product<0, 4, 6>();
        tiles.template load<7>(b + kTileSide, block.b_stride);
        tiles.template add_product<1, 4, 7>();
        tiles.template load<5>(a + kTileSide * block.a_stride, block.a_stride);
        tiles.template add_product<2, 5, 6>();
        tiles.template add_product<3, 5, 7>();
      }
      tiles.template store<0>(sums.data(), kSide);
      tiles.template store<1>(&sums[kTileSide], kSide);
      tiles.template store<2>(&sums[kTileSide * kSide], kSide);
      tiles.template store<3>(&sums[kTileSide * kSide + kTileSide], kSide);
      const std::int64_t width = std::min(kSide, block.columns - column);
      for (std::int64_t i = 0; i < std::min(kSide, block.rows - row); ++i) {
        float* const to = block.c + block.c_rows[row + i] + column;
        const float* const from = &sums[i * kSide];
        if (!block.accumulate) std::fill_n(to, width, 0.0F);
#pragma omp simd
        for (std::int64_t j = 0; j < width; ++j) to[j] += from[j];
      }
    }
  }
}

}  // namespace shoal::detail::cpu
