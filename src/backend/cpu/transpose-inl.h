// Transposing in registers, a square of one vector's side at a time. Each cache line is then read once and
// written once, however long the strides are.

#if defined(SHOAL_CPU_TRANSPOSE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHOAL_CPU_TRANSPOSE_INL_H
#undef SHOAL_CPU_TRANSPOSE_INL_H
#else
#define SHOAL_CPU_TRANSPOSE_INL_H
#endif

#include <array>
#include <cstdint>

#include "backend/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shoal::detail::cpu::HWY_NAMESPACE {

using Square = std::array<Floats, kLanes>;

/// The even elements of two vectors that follow each other, and then the odd ones.
HWY_INLINE std::array<Floats, 2> unzip(Floats first, Floats second) {
#if HWY_TARGET == HWY_SCALAR
  return {first, second};
#else
  return {hn::ConcatEven(kFloats, second, first), hn::ConcatOdd(kFloats, second, first)};
#endif
}

#if HWY_TARGET == HWY_AVX2
/// AVX2 unzips in two instructions, so it works within the halves of its vectors first.
HWY_INLINE Square transposed(const Square& rows) {
  Square quads;
#pragma GCC unroll 2
  for (int i = 0; i < kLanes; i += 4) {
    const Floats early_even = hn::InterleaveLower(kFloats, rows[i], rows[i + 2]);
    const Floats early_odd = hn::InterleaveLower(kFloats, rows[i + 1], rows[i + 3]);
    const Floats late_even = hn::InterleaveUpper(kFloats, rows[i], rows[i + 2]);
    const Floats late_odd = hn::InterleaveUpper(kFloats, rows[i + 1], rows[i + 3]);
    quads[i] = hn::InterleaveLower(kFloats, early_even, early_odd);
    quads[i + 1] = hn::InterleaveUpper(kFloats, early_even, early_odd);
    quads[i + 2] = hn::InterleaveLower(kFloats, late_even, late_odd);
    quads[i + 3] = hn::InterleaveUpper(kFloats, late_even, late_odd);
  }
  Square columns;
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    columns[i] = hn::ConcatLowerLower(kFloats, quads[i + 4], quads[i]);
    columns[i + 4] = hn::ConcatUpperUpper(kFloats, quads[i + 4], quads[i]);
  }
  return columns;
}
#else
/// Each round of unzipping moves the lowest bit of an element's column to the top of its row.
template <std::int64_t kLeft = kLanes>
HWY_INLINE Square transposed(const Square& rows) {
  if constexpr (kLeft == 1) {
    return rows;
  } else {
    Square next;
#pragma GCC unroll 8
    for (std::int64_t i = 0; i < kLanes / 2; ++i) {
      const std::array<Floats, 2> halves = unzip(rows[2 * i], rows[2 * i + 1]);
      next[i] = halves[0];
      next[i + kLanes / 2] = halves[1];
    }
    return transposed<kLeft / 2>(next);
  }
}
#endif

/// Calls store(j, column j) for the first `columns` columns of the square whose rows are load(i). Those from
/// `rows` on are zero.
template <class Load, class Store>
HWY_INLINE void transpose_square(std::int64_t rows, std::int64_t columns, const Load& load,
                                 const Store& store) {
  Square square;
#pragma GCC unroll 16
  for (std::int64_t i = 0; i < kLanes; ++i) square[i] = i < rows ? load(i) : splat(0);
  square = transposed(square);
#pragma GCC unroll 16
  for (std::int64_t j = 0; j < kLanes; ++j) {
    if (j < columns) store(j, square[j]);
  }
}

/// to[to_rows[j] + i] = from[from_rows[i] + j] for `rows` values of i and `columns` values of j.
template <class FromRows, class ToRows>
HWY_INLINE void transpose_block(const float* from, FromRows from_rows, std::int64_t rows,
                                std::int64_t columns, float* to, ToRows to_rows) {
  for (std::int64_t i = 0; i < rows; i += kLanes) {
    for (std::int64_t j = 0; j < columns; j += kLanes) {
      const auto move = [&](std::int64_t height, std::int64_t width, auto in,
                            auto out) HWY_ATTR __attribute__((always_inline)) {
        transpose_square(
            height, width, [&](std::int64_t row) HWY_ATTR { return in.load(from + from_rows[i + row] + j); },
            [&](std::int64_t column, Floats v) HWY_ATTR { out.store(v, to + to_rows[j + column] + i); });
      };
      const std::int64_t height = std::min(kLanes, rows - i);
      const std::int64_t width = std::min(kLanes, columns - j);
      height == kLanes&& width == kLanes ? move(kLanes, kLanes, AllLanes{}, AllLanes{})
                                         : move(height, width, FirstLanes{width}, FirstLanes{height});
    }
  }
}

}  // namespace shoal::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
