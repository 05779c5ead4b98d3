// The general matrix multiplication (GEMM) under matmul, convolution and attention. A panel of `b`, a few
// vectors wide, is packed into the first-level cache. The macro-kernel sweeps over it with a micro-kernel
// that keeps six rows of sums in registers, and broadcasts the elements of `a` from wherever those lie.
//
// On one Zen 3 core it reaches 89 to 96 GFLOP/s where the sides are 256 to 3,072 long. That is within 4% of
// oneDNN 2.6, or ahead of it, so Shoal needs no BLAS.

#include "backend/cpu/gemm.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <type_traits>
#include <utility>
#include <vector>

#include "backend/cpu/ranges.h"
#include "backend/cpu/simd.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/gemm.cpp"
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
// The narrow panels of AVX2 can be deeper, and need more rows to repay their packing.
constexpr bool kIsAvx2 = HWY_TARGET == HWY_AVX2;
constexpr std::int64_t kPanelDepth = kIsAvx2 ? 384 : 320;
// The part of `a` that meets every panel stays in the second-level cache, or streams from the third.
constexpr std::int64_t kBlockElements = std::int64_t{kIsAvx2 ? 144 : 64} * 1024;
constexpr std::int64_t kMostBlockRows = 1024;
// A part of `b` that spans no more than this stays in the first-level cache without being packed.
constexpr std::int64_t kCompactElements = 4096;

/// Some columns of `b`, in rows that can be read to a whole number of vectors.
struct Panel {
  Range columns;
  const float* data;
  std::int64_t stride;
};

template <class Weight = float>
HWY_INLINE const Weight* elements_of(const GemmArgs::Right& b) {
  return static_cast<const Weight*>(b.data);
}

std::int64_t bytes_per_element(const GemmArgs::Right& b) { return b.dtype == DType::f32 ? 4 : 2; }

/// Asks for the next panel's part of `b` a few cache lines at a time, while this one is being used. Its lines
/// lie too far apart for the hardware to foresee them.
class PanelPrefetcher {
 public:
  PanelPrefetcher(const GemmArgs& args, const Panel& panel) {
    const GemmArgs::Right& b = args.b;
    const std::int64_t next = panel.columns.end;
    if (next + kPanelColumns > args.columns || b.depth.offsets() != nullptr) return;
    const bool by_steps = b.column_stride == 1;
    const std::int64_t bytes = bytes_per_element(b);
    run_ = elements_of<std::byte>(b) + bytes * next * b.column_stride;
    run_stride_ = bytes * (by_steps ? b.depth.stride() : b.column_stride);
    run_length_ = bytes * (by_steps ? kPanelColumns : b.depth.stride() == 1 ? args.depth : 0);
    runs_left_ = by_steps ? args.depth : kPanelColumns;
    runs_per_tile_ = ceil_div(runs_left_, ceil_div(args.rows, kTileRows));
  }

  HWY_INLINE void advance() {
    for (std::int64_t i = 0; i < runs_per_tile_ && runs_left_ > 0; ++i, --runs_left_, run_ += run_stride_) {
      for (std::int64_t j = 0; j < run_length_; j += 4 * kLineElements) __builtin_prefetch(run_ + j, 0, 2);
    }
  }

 private:
  /// All three are in bytes.
  const std::byte* run_ = nullptr;
  std::int64_t run_stride_ = 0;
  std::int64_t run_length_ = 0;
  std::int64_t runs_left_ = 0;
  std::int64_t runs_per_tile_ = 0;
};

/// How a tile finds the elements of `a` along the depth, and what they hold.
enum class Reading : std::uint8_t { strided, listed, per_column, paired, paired_natively };

/// sum + a * b. Where the processor has no bf16 dot product, the halves of the words are multiplied apart.
template <Reading kReading>
HWY_INLINE Floats multiply_add(Floats sum, Floats a, Floats b) {
  if constexpr (kReading == Reading::paired) {
    const hn::RebindToUnsigned<FloatTag> words;
    const Floats upper = hn::BitCast(kFloats, hn::Set(words, 0xFFFF0000U));
    const auto lower = [&](Floats x) HWY_ATTR {
      return hn::BitCast(kFloats, hn::ShiftLeft<16>(hn::BitCast(words, x)));
    };
    return hn::MulAdd(lower(a), lower(b), hn::MulAdd(hn::And(a, upper), hn::And(b, upper), sum));
#if HWY_TARGET == HWY_AVX3
  } else if constexpr (kReading == Reading::paired_natively) {
    // Debian's Highway has no target with this instruction.
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
    return sum;
#endif
  } else {
    return hn::MulAdd(a, b, sum);
  }
}

/// The starts of a tile's rows. A tile that is one row too tall has its last row twice.
template <int kRows, class T>
HWY_INLINE std::array<T*, kRows> locate_rows(T* data, Axis axis, std::int64_t first, std::int64_t count) {
  std::array<T*, kRows> starts{};
  if (axis.offsets() != nullptr) {
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r)
      starts[r] = data + axis.offsets()[first + (r + 1 < kRows ? r : count - 1)];
  } else {
    starts[0] = data + first * axis.stride();
#pragma GCC unroll 6
    for (int r = 1; r < kRows; ++r)
      starts[r] = starts[r - 1] + (r + 1 < kRows || count == kRows ? axis.stride() : 0);
  }
  return starts;
}

template <Reading kReading, int kRows, int kVectors>
HWY_INLINE void micro_kernel(const GemmArgs& args, const Panel& panel, std::int64_t first_row,
                             std::int64_t rows) {
  const FirstLanes last_lanes{panel.columns.size() - (kVectors - 1) * kLanes};
  const auto a = locate_rows<kRows>(args.a.data + (kReading == Reading::per_column ? panel.columns.begin : 0),
                                    args.a.rows, first_row, rows);
  const auto c = locate_rows<kRows>(args.c.data + panel.columns.begin, args.c.rows, first_row, rows);
  Floats sums[kRows][kVectors];
#pragma GCC unroll 6
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      sums[r][v] = splat(0);
      if (v * kLanes % kLineElements == 0) hwy::Prefetch(c[r] + v * kLanes);
    }
  }

  const std::int64_t* const offsets = args.a.depth.offsets();
  const std::int64_t stride = args.a.depth.stride();
  const float* panel_row = panel.data;
  std::int64_t offset = 0;
#pragma GCC unroll 4
  for (std::int64_t step = 0; step < args.depth; ++step, offset += stride) {
    if (kReading == Reading::listed || kReading == Reading::per_column) offset = offsets[step];
    // Hides the offset's pattern, so that the rows share one index instead of each getting arithmetic of its
    // own.
    asm("" : "+r"(offset));
    Floats b[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) b[v] = hn::LoadU(kFloats, panel_row + v * kLanes);
    panel_row += panel.stride;
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        const float* const from = a[r] + offset;
        const Floats factor = kReading != Reading::per_column ? splat(*from)
                              : v + 1 < kVectors              ? AllLanes().load(from + v * kLanes)
                                                              : last_lanes.load(from + v * kLanes);
        sums[r][v] = multiply_add<kReading>(sums[r][v], factor, b[v]);
      }
    }
  }

  const bool accumulate = args.accumulate;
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
    for_each_vector(panel.columns.size(), [&](std::int64_t j, auto lanes) HWY_ATTR {
      write(hn::Load(kFloats, &edge[r][j]), c[r] + j, lanes);
    });
  }
}

template <Reading kReading, int kVectors = kTileVectors>
HWY_NOINLINE void macro_kernel(const GemmArgs& whole, const Panel& part) {
  if constexpr (kVectors > 1) {
    if (part.columns.size() <= (kVectors - 1) * kLanes)
      return macro_kernel<kReading, kVectors - 1>(whole, part);
  }
  // Vector stores may alias anything but locals.
  const GemmArgs args = whole;
  const Panel panel = part;
  PanelPrefetcher prefetcher(args, panel);
  for (std::int64_t row = 0; row < args.rows;) {
    prefetcher.advance();
    const std::int64_t left = args.rows - row;
    // Two rows have too few sums to keep the FMA units busy, so eight are cut into four and four.
    if (left == 5 || left == 6 || left > 8) {
      micro_kernel<kReading, kTileRows, kVectors>(args, panel, row, std::min<std::int64_t>(left, kTileRows));
      row += kTileRows;
    } else if (left > 2) {
      micro_kernel<kReading, 4, kVectors>(args, panel, row, std::min<std::int64_t>(left, 4));
      row += 4;
    } else {
      micro_kernel<kReading, 2, kVectors>(args, panel, row, left);
      row += 2;
    }
  }
}

#if HWY_TARGET != HWY_SCALAR
/// Four elements from every fourth column, side by side.
template <class D>
HWY_INLINE hn::Vec<D> load_quads(D d, const hn::TFromD<D>* from, std::int64_t column_stride) {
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
template <class Weight>
HWY_INLINE void transpose_quads(const Weight* from, std::int64_t column_stride, float* to) {
#if HWY_TARGET == HWY_SCALAR
  (void)column_stride;
  for (std::int64_t step = 0; step < 4; ++step)
    to[step * kPanelColumns] = hn::GetLane(load_widened(from + step, AllLanes{}));
#else
  const auto quads_from = [&](std::int64_t column) HWY_ATTR {
    if constexpr (std::is_same_v<Weight, float>) {
      return load_quads(kFloats, from + column * column_stride, column_stride);
    } else {
      const auto* const words = reinterpret_cast<const std::uint16_t*>(from + column * column_stride);
      return hn::PromoteTo(
          kFloats, hn::BitCast(hn::Rebind<Weight, FloatTag>(),
                               load_quads(hn::Rebind<std::uint16_t, FloatTag>(), words, column_stride)));
    }
  };
  const Floats c0 = quads_from(0);
  const Floats c1 = quads_from(1);
  const Floats c2 = quads_from(2);
  const Floats c3 = quads_from(3);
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

template <class Weight>
HWY_NOINLINE void pack_panel(const GemmArgs::Right b, std::int64_t steps, Range columns, float* panel) {
  const Weight* const corner = elements_of<Weight>(b) + columns.begin * b.column_stride;
  const auto start_of = [&](std::int64_t step) { return corner + b.depth[step]; };
  if (b.column_stride == 1 && columns.size() == kPanelColumns) {
    for (std::int64_t step = 0; step < steps; ++step) {
      const Weight* const from = start_of(step);
#pragma GCC unroll 4
      for (std::int64_t j = 0; j < kPanelColumns; j += kLanes) {
        hn::Store(load_widened(from + j, AllLanes{}), kFloats, panel + step * kPanelColumns + j);
      }
    }
    return;
  }
  if (b.column_stride == 1) {
    for (std::int64_t step = 0; step < steps; ++step) {
      for_each_vector(columns.size(), [&](std::int64_t j, auto lanes) HWY_ATTR {
        hn::Store(load_widened(start_of(step) + j, lanes), kFloats, panel + step * kPanelColumns + j);
      });
    }
    return;
  }
  // One vector of columns at a time: with a stride of 4 KiB, more would not fit in a cache set.
  for (std::int64_t j = 0; j < columns.size(); j += kLanes) {
    const std::int64_t lanes = std::min(kLanes, columns.size() - j);
    for (std::int64_t step = 0; step < steps;) {
      const Weight* const from = start_of(step);
      float* const to = panel + step * kPanelColumns + j;
      if (lanes == kLanes && step + 4 <= steps &&
          (b.depth.stride() == 1 || (start_of(step + 1) == from + 1 && start_of(step + 2) == from + 2 &&
                                     start_of(step + 3) == from + 3))) {
        transpose_quads(from + j * b.column_stride, b.column_stride, to);
        step += 4;
      } else {
        hn::Store(splat(0), kFloats, to);
        for (std::int64_t lane = 0; lane < lanes; ++lane)
          to[lane] = widened(from[(j + lane) * b.column_stride]);
        ++step;
      }
    }
  }
}

/// With a row or two against contiguous columns, packing would cost more than the product.
void gemm_by_dots(const GemmArgs& args) {
  for (std::int64_t column = 0; column < args.columns; ++column) {
    const float* const b = elements_of(args.b) + column * args.b.column_stride;
    for (std::int64_t row = 0; row < args.rows; ++row) {
      const float* const a = args.a.data + args.a.rows[row];
      const float sum = dot(a, b, args.depth);
      float& c = args.c.data[args.c.rows[row] + column];
      c = args.accumulate ? c + sum : sum;
    }
  }
}

/// One row is bound by reading `b`, which is fastest in memory order and not panel by panel.
void gemv(const GemmArgs args) {
  const float* const a = args.a.data + args.a.rows[0];
  float* const c = args.c.data + args.c.rows[0];
  if (!args.accumulate) std::fill_n(c, args.columns, 0.0F);
  const auto add_steps = [&](auto... steps) HWY_ATTR {
    for_each_vector(args.columns, [=](std::int64_t j, auto lanes) HWY_ATTR {
      Floats sum = lanes.load(c + j);
      ((sum = hn::MulAdd(splat(steps.first), lanes.load(steps.second + j), sum)), ...);
      lanes.store(sum, c + j);
    });
  };
  const auto at = [&](std::int64_t step) {
    return std::pair(a[args.a.depth[step]], elements_of(args.b) + args.b.depth[step]);
  };
  std::int64_t step = 0;
  for (; step + 4 <= args.depth; step += 4) add_steps(at(step), at(step + 1), at(step + 2), at(step + 3));
  for (; step < args.depth; ++step) add_steps(at(step));
}

/// The terms `steps` of the rows `rows`, as a GEMM of its own.
GemmArgs part_of(const GemmArgs& args, Range rows, Range steps) {
  const auto skip = [](auto*& data, Axis& axis, std::int64_t count) {
    if (axis.offsets() != nullptr) {
      axis = Axis(axis.offsets() + count);
    } else {
      data += axis[count];
    }
  };
  GemmArgs part = args;
  part.rows = rows.size();
  part.depth = steps.size();
  part.accumulate = args.accumulate || steps.begin > 0;
  skip(part.a.data, part.a.rows, rows.begin);
  skip(part.a.data, part.a.depth, steps.begin);
  if (args.b.depth.offsets() != nullptr) {
    part.b.depth = Axis(args.b.depth.offsets() + steps.begin);
  } else {
    part.b.data = elements_of<std::byte>(args.b) + bytes_per_element(args.b) * args.b.depth[steps.begin];
  }
  skip(part.c.data, part.c.rows, rows.begin);
  return part;
}

auto macro_kernel_for(const GemmArgs& block) {
#if HWY_TARGET == HWY_AVX3
  if (block.paired && __builtin_cpu_supports("avx512bf16")) return &macro_kernel<Reading::paired_natively>;
#endif
  if (block.paired) return &macro_kernel<Reading::paired>;
  if (block.per_column) return &macro_kernel<Reading::per_column>;
  return block.a.depth.offsets() != nullptr ? &macro_kernel<Reading::listed>
                                            : &macro_kernel<Reading::strided>;
}

/// Multiplies a block of `a` with every panel of `b`.
void gemm_block(const GemmArgs& block) {
  HWY_ALIGN_MAX std::array<float, kPanelDepth * kPanelColumns> panel;
  const auto run = macro_kernel_for(block);
  // Packing pays only if several tiles read the panel, and it would not stay in the cache where it lies.
  const std::int64_t stride = std::abs(block.b.depth.stride());
  const auto pack = block.b.dtype == DType::f32    ? &pack_panel<float>
                    : block.b.dtype == DType::bf16 ? &pack_panel<hwy::bfloat16_t>
                                                   : &pack_panel<hwy::float16_t>;
  const bool in_place =
      block.b.dtype == DType::f32 && block.b.column_stride == 1 && block.b.depth.offsets() == nullptr &&
      (block.rows <= 2 * kTileRows || stride <= kPanelColumns || block.depth * stride <= kCompactElements);
  for (std::int64_t first = 0; first < block.columns; first += kPanelColumns) {
    const Range columns{first, std::min(first + kPanelColumns, block.columns)};
    if (in_place && columns.size() % kLanes == 0) {
      run(block, {columns, elements_of(block.b) + first, block.b.depth.stride()});
    } else {
      pack(block.b, block.depth, columns, panel.data());
      run(block, {columns, panel.data(), kPanelColumns});
    }
  }
}

/// A block of a transposed `a`, copied so that each tile reads one run of memory. Where it lies, a tile would
/// use a third of each cache line, and a long stride crowds those lines into a few cache sets.
class PackedBlock {
 public:
  static bool pays_for(const GemmArgs& block) {
    return block.a.rows.stride() == 1 && block.a.depth.stride() >= kLongStride &&
           block.columns >= kFewestColumns;
  }

  GemmArgs::Left pack(const GemmArgs& block) {
    constexpr std::int64_t kStepsAtOnce = 8;
    const std::int64_t depth = block.depth;
    const std::int64_t stride = block.a.depth.stride();
    for (std::int64_t row = 0; row < block.rows; ++row)
      rows_[row] = row / kTileRows * kTileRows * depth + row % kTileRows;
    for (std::int64_t first = 0; first < depth; first += kStepsAtOnce) {
      const std::int64_t steps = std::min(kStepsAtOnce, depth - first);
      const std::int64_t ahead = std::min(2 * kStepsAtOnce, depth - first);
      for (std::int64_t row = 0; row < block.rows; row += kTileRows) {
        const float* const from = block.a.data + first * stride + row;
        float* const to = &elements_[row * depth + first * kTileRows];
        // The hardware does not follow this many runs at once. Two tiles span less than a cache line.
        if (row / kTileRows % 2 == 0) {
          for (std::int64_t step = steps; step < ahead; ++step) __builtin_prefetch(from + step * stride);
        }
        const auto copy = [=](auto count) {
          for (std::int64_t step = 0; step < steps; ++step)
            std::memcpy(to + step * kTileRows, from + step * stride, count * sizeof(float));
        };
        if (row + kTileRows <= block.rows) {
          copy(std::integral_constant<int, kTileRows>());
        } else {
          copy(block.rows - row);
        }
      }
    }
    return {elements_.data(), Axis(rows_.data()), kTileRows};
  }

 private:
  static constexpr std::int64_t kLongStride = 128;
  static constexpr std::int64_t kFewestColumns = 128;

  // Blocks are rounded up to whole tiles.
  std::vector<float> elements_ = std::vector<float>(kBlockElements + kTileRows * kPanelDepth);
  std::vector<std::int64_t> rows_ = std::vector<std::int64_t>(kMostBlockRows + kTileRows);
};

void gemm_blocked(const GemmArgs& args) {
  const bool is_thin = args.rows <= 2 && args.b.dtype == DType::f32;
  if (is_thin && !args.paired && args.a.depth.stride() == 1 && args.b.depth.stride() == 1) {
    return gemm_by_dots(args);
  }
  if (is_thin && args.rows == 1 && args.columns > kPanelColumns && args.b.column_stride == 1 &&
      !args.per_column) {
    return gemv(args);
  }
  const Ranges steps(args.depth, kPanelDepth, kLineElements);
  const Ranges rows(args.rows, std::min(kBlockElements / steps.longest(), kMostBlockRows), kTileRows);
  for (std::int64_t i = 0; i < rows.count(); ++i) {
    for (std::int64_t k = 0; k < steps.count(); ++k) {
      GemmArgs block = part_of(args, rows[i], steps[k]);
      if (PackedBlock::pays_for(block)) {
        thread_local PackedBlock packed;
        block.a = packed.pack(block);
      }
      gemm_block(block);
    }
  }
}

std::int64_t columns_of_panel() { return kPanelColumns; }

}  // namespace
}  // namespace shoal::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::detail::cpu {

HWY_EXPORT(gemm_blocked);
HWY_EXPORT(columns_of_panel);

std::int64_t gemm_panel_columns() { return HWY_DYNAMIC_DISPATCH(columns_of_panel)(); }

void gemm(const GemmArgs& args) {
  if (args.depth > 0) {
    HWY_DYNAMIC_DISPATCH(gemm_blocked)(args);
  } else if (!args.accumulate) {
    for (std::int64_t row = 0; row < args.rows; ++row) {
      std::fill_n(args.c.data + args.c.rows[row], args.columns, 0.0F);
    }
  }
}

}  // namespace shoal::detail::cpu
#endif
