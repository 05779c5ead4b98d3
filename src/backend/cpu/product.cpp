// A register-blocked product. A panel of `b`, a few vectors wide, is packed into the first-level cache, and
// tiles of six rows sweep over it while they broadcast the elements of `a` from wherever those lie.

#include "backend/cpu/product.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>

#include "backend/cpu/ranges.h"
#include "backend/cpu/simd.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/product.cpp"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>

#include "backend/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shoal::detail::cpu::HWY_NAMESPACE {
namespace {

// A tile's sums take three quarters of the registers, of which AVX-512 and Arm have 32 and the others 16.
constexpr int kTileRows = 6;
constexpr int kTileVectors = kLanes == 16 || HWY_ARCH_ARM_A64 ? 4 : 2;
constexpr std::int64_t kPanelColumns = kTileVectors * kLanes;
constexpr std::int64_t kPanelDepth = 320;
// The part of `a` that meets every panel stays in the second-level cache.
constexpr std::int64_t kBlockElements = std::int64_t{64} * 1024;
constexpr std::int64_t kCompactElements = 4096;

/// Part of a product: some rows, against one panel of `b`.
struct Sweep {
  std::int64_t first_row;
  std::int64_t end_row;
  std::int64_t first_column;
  std::int64_t columns;
  std::int64_t first_step;
  std::int64_t steps;
  /// Its rows can be read to a whole number of vectors.
  const float* panel;
  std::int64_t panel_stride;
};

enum class Reading : std::uint8_t { strided, listed, per_column };

template <Reading kReading, int kRows, int kVectors>
HWY_INLINE void multiply_tile(const Product& product, const Sweep& sweep, std::int64_t first_row) {
  // A tile that is one row too tall computes its last row twice.
  const std::int64_t rows = std::min<std::int64_t>(kRows, sweep.end_row - first_row);
  const FirstLanes last_lanes{sweep.columns - (kVectors - 1) * kLanes};
  const float* a[kRows];
  float* c[kRows];
  Floats sums[kRows][kVectors];
#pragma GCC unroll 6
  for (int r = 0; r < kRows; ++r) {
    const std::int64_t row = first_row + (r + 1 < kRows ? r : rows - 1);
    a[r] = product.a.data + product.a.rows[row] + (kReading == Reading::per_column ? sweep.first_column : 0);
    c[r] = product.c.data + product.c.rows[row] + sweep.first_column;
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      sums[r][v] = splat(0);
      if (v * kLanes % 16 == 0) hwy::Prefetch(c[r] + v * kLanes);
    }
  }

  const std::int64_t* const offsets = product.a.depth.offsets();
  const std::int64_t stride = product.a.depth.stride();
  const float* panel_row = sweep.panel;
#pragma GCC unroll 2
  for (std::int64_t step = sweep.first_step; step < sweep.first_step + sweep.steps; ++step) {
    const std::int64_t offset = kReading == Reading::strided ? step * stride : offsets[step];
    Floats b[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) b[v] = hn::LoadU(kFloats, panel_row + v * kLanes);
    panel_row += sweep.panel_stride;
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        const float* const from = a[r] + offset;
        const Floats factor = kReading != Reading::per_column ? splat(*from)
                              : v + 1 < kVectors              ? AllLanes().load(from + v * kLanes)
                                                              : last_lanes.load(from + v * kLanes);
        sums[r][v] = hn::MulAdd(factor, b[v], sums[r][v]);
      }
    }
  }

  const bool accumulate = product.accumulate || sweep.first_step > 0;
  const auto write = [accumulate](Floats sum, float* to, auto lanes)
                         HWY_ATTR { lanes.store(accumulate ? hn::Add(sum, lanes.load(to)) : sum, to); };
  if (rows == kRows && last_lanes.count == kLanes) {
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) write(sums[r][v], c[r] + v * kLanes, AllLanes{});
    }
    return;
  }
  // Indexing `sums` with a variable would keep them in memory throughout.
  HWY_ALIGN float edge[kRows][kVectors * kLanes];
#pragma GCC unroll 6
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) hn::Store(sums[r][v], kFloats, &edge[r][v * kLanes]);
  }
  for (std::int64_t r = 0; r < rows; ++r) {
    for_each_vector(sweep.columns, [&](std::int64_t j, auto lanes)
                                       HWY_ATTR { write(hn::Load(kFloats, &edge[r][j]), c[r] + j, lanes); });
  }
}

template <Reading kReading, int kVectors = kTileVectors>
HWY_NOINLINE void run_sweep(const Product& whole, const Sweep& part) {
  if constexpr (kVectors > 1) {
    if (part.columns <= (kVectors - 1) * kLanes) return run_sweep<kReading, kVectors - 1>(whole, part);
  }
  // Vector stores may alias anything but locals.
  const Product product = whole;
  const Sweep sweep = part;
  for (std::int64_t row = sweep.first_row; row < sweep.end_row;) {
    const std::int64_t left = sweep.end_row - row;
    // Two rows have too few sums to keep the FMA units busy, so eight are cut into four and four.
    if (left == 5 || left == 6 || left > 8) {
      multiply_tile<kReading, kTileRows, kVectors>(product, sweep, row);
      row += kTileRows;
    } else if (left > 2) {
      multiply_tile<kReading, 4, kVectors>(product, sweep, row);
      row += 4;
    } else {
      multiply_tile<kReading, 2, kVectors>(product, sweep, row);
      row += 2;
    }
  }
}

#if HWY_TARGET != HWY_SCALAR
/// Four elements from every fourth column, side by side.
template <class D>
HWY_INLINE hn::Vec<D> load_quads(D d, const float* from, std::int64_t column_stride) {
  constexpr std::int64_t kCount = hn::MaxLanes(D());
  if constexpr (kCount == 4) {
    return hn::LoadU(d, from);
  } else {
    const hn::Half<D> half;
    return hn::Combine(d, load_quads(half, from + kCount / 2 * column_stride, column_stride),
                       load_quads(half, from, column_stride));
  }
}
#endif

/// Packs four steps of one vector of columns, whose steps are adjacent in memory.
HWY_INLINE void transpose_quads(const float* from, std::int64_t column_stride, float* to) {
#if HWY_TARGET == HWY_SCALAR
  (void)column_stride;
  for (std::int64_t step = 0; step < 4; ++step) to[step * kPanelColumns] = from[step];
#else
  const Floats c0 = load_quads(kFloats, from, column_stride);
  const Floats c1 = load_quads(kFloats, from + column_stride, column_stride);
  const Floats c2 = load_quads(kFloats, from + 2 * column_stride, column_stride);
  const Floats c3 = load_quads(kFloats, from + 3 * column_stride, column_stride);
  const Floats early_even = hn::InterleaveLower(kFloats, c0, c2);
  const Floats early_odd = hn::InterleaveLower(kFloats, c1, c3);
  const Floats late_even = hn::InterleaveUpper(kFloats, c0, c2);
  const Floats late_odd = hn::InterleaveUpper(kFloats, c1, c3);
  hn::Store(hn::InterleaveLower(kFloats, early_even, early_odd), kFloats, to);
  hn::Store(hn::InterleaveUpper(kFloats, early_even, early_odd), kFloats, to + kPanelColumns);
  hn::Store(hn::InterleaveLower(kFloats, late_even, late_odd), kFloats, to + 2 * kPanelColumns);
  hn::Store(hn::InterleaveUpper(kFloats, late_even, late_odd), kFloats, to + 3 * kPanelColumns);
#endif
}

HWY_NOINLINE void pack_panel(const Product::Right b, const Sweep sweep, float* panel) {
  const float* const corner = b.data + sweep.first_column * b.column_stride;
  const auto start_of = [&](std::int64_t step) { return corner + b.depth[sweep.first_step + step]; };
  if (b.column_stride == 1 && sweep.columns == kPanelColumns) {
    for (std::int64_t step = 0; step < sweep.steps; ++step) {
      const float* const from = start_of(step);
#pragma GCC unroll 4
      for (std::int64_t j = 0; j < kPanelColumns; j += kLanes) {
        hn::Store(hn::LoadU(kFloats, from + j), kFloats, panel + step * kPanelColumns + j);
      }
    }
    return;
  }
  if (b.column_stride == 1) {
    for (std::int64_t step = 0; step < sweep.steps; ++step) {
      for_each_vector(sweep.columns, [&](std::int64_t j, auto lanes) HWY_ATTR {
        hn::Store(lanes.load(start_of(step) + j), kFloats, panel + step * kPanelColumns + j);
      });
    }
    return;
  }
  // One vector of columns at a time: with a stride of 4 KiB, more would not fit in a cache set.
  for (std::int64_t j = 0; j < sweep.columns; j += kLanes) {
    const std::int64_t lanes = std::min(kLanes, sweep.columns - j);
    for (std::int64_t step = 0; step < sweep.steps;) {
      const float* const from = start_of(step);
      float* const to = panel + step * kPanelColumns + j;
      if (lanes == kLanes && step + 4 <= sweep.steps &&
          (b.depth.stride() == 1 || (start_of(step + 1) == from + 1 && start_of(step + 2) == from + 2 &&
                                     start_of(step + 3) == from + 3))) {
        transpose_quads(from + j * b.column_stride, b.column_stride, to);
        step += 4;
      } else {
        hn::Store(splat(0), kFloats, to);
        for (std::int64_t lane = 0; lane < lanes; ++lane) to[lane] = from[(j + lane) * b.column_stride];
        ++step;
      }
    }
  }
}

/// With a row or two against contiguous columns, packing would cost more than the product.
void multiply_by_dots(const Product& product) {
  for (std::int64_t column = 0; column < product.columns; ++column) {
    const float* const b = product.b.data + column * product.b.column_stride;
    for (std::int64_t row = 0; row < product.rows; ++row) {
      const float* const a = product.a.data + product.a.rows[row];
      const float sum = dot(a, b, product.depth);
      float& c = product.c.data[product.c.rows[row] + column];
      c = product.accumulate ? c + sum : sum;
    }
  }
}

void multiply_blocks(const Product& product) {
  if (product.rows <= 2 && product.a.depth.stride() == 1 && product.b.depth.stride() == 1) {
    return multiply_by_dots(product);
  }
  HWY_ALIGN_MAX std::array<float, kPanelDepth * kPanelColumns> panel;
  const auto run = product.per_column                     ? run_sweep<Reading::per_column>
                   : product.a.depth.offsets() != nullptr ? run_sweep<Reading::listed>
                                                          : run_sweep<Reading::strided>;
  const std::int64_t steps = Ranges(product.depth, kPanelDepth, 16).longest();
  const std::int64_t rows =
      Ranges(product.rows, kBlockElements / std::max<std::int64_t>(steps, 64), kTileRows).longest();
  // Packing pays only if several tiles read the panel, and it would not stay in the cache where it lies.
  const bool in_place =
      product.b.column_stride == 1 && product.b.depth.offsets() == nullptr &&
      (rows <= 2 * kTileRows || steps * std::abs(product.b.depth.stride()) <= kCompactElements);

  Sweep sweep{};
  for (sweep.first_row = 0; sweep.first_row < product.rows; sweep.first_row += rows) {
    sweep.end_row = std::min(sweep.first_row + rows, product.rows);
    for (sweep.first_step = 0; sweep.first_step < product.depth; sweep.first_step += steps) {
      sweep.steps = std::min(steps, product.depth - sweep.first_step);
      for (sweep.first_column = 0; sweep.first_column < product.columns;
           sweep.first_column += kPanelColumns) {
        sweep.columns = std::min(kPanelColumns, product.columns - sweep.first_column);
        if (in_place && sweep.columns % kLanes == 0) {
          sweep.panel = product.b.data + product.b.depth[sweep.first_step] + sweep.first_column;
          sweep.panel_stride = product.b.depth.stride();
        } else {
          pack_panel(product.b, sweep, panel.data());
          sweep.panel = panel.data();
          sweep.panel_stride = kPanelColumns;
        }
        run(product, sweep);
      }
    }
  }
}

}  // namespace
}  // namespace shoal::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::detail::cpu {

HWY_EXPORT(multiply_blocks);

void multiply(const Product& product) {
  if (product.depth > 0) {
    HWY_DYNAMIC_DISPATCH(multiply_blocks)(product);
  } else if (!product.accumulate) {
    for (std::int64_t row = 0; row < product.rows; ++row) {
      std::fill_n(product.c.data + product.c.rows[row], product.columns, 0.0F);
    }
  }
}

}  // namespace shoal::detail::cpu
#endif
