// Multiplies rows of a GEMM's `a` with one panel of its `b`. The macro-kernel sweeps over the rows with a
// micro-kernel that keeps six rows of sums in registers, broadcasts the elements of `a` from wherever those
// lie, and prefetches what comes next.

#if defined(SHOAL_CPU_MICRO_KERNEL_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHOAL_CPU_MICRO_KERNEL_INL_H
#undef SHOAL_CPU_MICRO_KERNEL_INL_H
#else
#define SHOAL_CPU_MICRO_KERNEL_INL_H
#endif

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include <hwy/cache_control.h>

#include "backend/cpu/gemm.h"
#include "backend/cpu/lanes-inl.h"
#include "backend/cpu/ranges.h"
#include "base/numeric.h"

HWY_BEFORE_NAMESPACE();
namespace shoal::detail::cpu::HWY_NAMESPACE {

// A tile's sums take three quarters of the registers, of which AVX-512 and Arm have 32 and the others 16.
inline constexpr int kTileRows = 6;
inline constexpr int kTileVectors = kLanes == 16 || HWY_ARCH_ARM_A64 ? 4 : 2;
inline constexpr std::int64_t kPanelColumns = kTileVectors * kLanes;

/// Some columns of `b`, in rows that can be read to a whole number of vectors.
struct Panel {
  Range columns;
  const float* data;
  std::int64_t stride;
  /// If it is given, the first tile copies the panel here as it reads it, and the others read the copy.
  float* copy = nullptr;
  /// Whether `a` is still to be fetched, and has contiguous rows. Each tile then prefetches those of the
  /// next.
  bool is_first_to_read_a = false;
  /// The next strip of `a`, described as a right operand. If it is given, the tiles prefetch it in the place
  /// of the next panel.
  const GemmArgs::Right* next_strip = nullptr;
};

template <class Weight = float>
HWY_INLINE const Weight* elements_of(const GemmArgs::Right& b) {
  return static_cast<const Weight*>(b.data);
}

inline std::int64_t bytes_per_element(const GemmArgs::Right& b) { return b.dtype == DType::f32 ? 4 : 2; }

inline const void* column_of(const GemmArgs::Right& b, std::int64_t column) {
  return elements_of<std::byte>(b) + bytes_per_element(b) * column * b.column_stride;
}

/// A tile's loop along the depth runs in turns, each of which starts by asking for a few cache lines. All at
/// once, they would fill the queue of misses, behind which the tile's own loads would wait.
struct Turns {
  /// The last row of `c` has to arrive within one turn.
  static constexpr std::int64_t kFewestSteps = 32;
  /// A shorter loop would lose more by stopping than it gains.
  static constexpr std::int64_t kShortestDepth = kTileRows / 2 * kFewestSteps;

  static Turns of(std::int64_t depth) {
    const std::int64_t rows = depth >= kTileRows * kFewestSteps ? 1 : 2;
    return {kTileRows / rows, ceil_div(depth * rows, kTileRows), rows};
  }

  std::int64_t count = 1;
  /// What each turn takes: its steps, and the rows of `c` that it asks for.
  std::int64_t steps = 0, rows = 0;
};

/// Asks for the elements that will be packed next while a panel is being multiplied. Their cache lines mostly
/// lie too far apart for the hardware to foresee them.
template <std::int64_t kColumns>
class PanelPrefetcher {
 public:
  /// Fetches the first `kColumns` columns of `b`, if it has data, over `turns` calls of `advance`.
  PanelPrefetcher(const GemmArgs::Right& b, std::int64_t depth, std::int64_t turns) {
    const bool by_steps = b.column_stride == 1;
    if (b.data == nullptr || b.depth.offsets() != nullptr || (!by_steps && b.depth.stride() != 1)) return;
    const std::int64_t bytes = bytes_per_element(b);
    piece_ = elements_of<std::byte>(b);
    run_stride_ = bytes * (by_steps ? b.depth.stride() : b.column_stride);
    run_bytes_ = round_up(bytes * (by_steps ? kColumns : depth), kPieceBytes);
    run_end_ = piece_ + run_bytes_;
    pieces_left_ = (by_steps ? depth : kColumns) * run_bytes_ / kPieceBytes;
    pieces_per_turn_ = ceil_div(pieces_left_, turns);
    // The hardware follows a contiguous panel by itself once it is under way.
    if (run_stride_ == run_bytes_) pieces_per_turn_ = std::min(pieces_per_turn_, kMostContiguousPieces);
  }

  HWY_INLINE void advance() {
    for (std::int64_t i = std::min(pieces_per_turn_, pieces_left_); i > 0; --i, --pieces_left_) {
#pragma GCC unroll 4
      for (std::int64_t j = 0; j < kPieceBytes; j += 4 * kLineElements) __builtin_prefetch(piece_ + j, 0, 2);
      piece_ += kPieceBytes;
      if (piece_ != run_end_) continue;
      run_end_ += run_stride_;
      piece_ = run_end_ - run_bytes_;
    }
  }

 private:
  static constexpr std::int64_t kMostContiguousPieces = 4;
  static constexpr std::int64_t kPieceBytes = round_up(kColumns, kLineElements) * sizeof(float);

  const std::byte* piece_ = nullptr;
  const std::byte* run_end_ = nullptr;
  std::int64_t run_stride_ = 0;
  std::int64_t run_bytes_ = 0;
  std::int64_t pieces_left_ = 0;
  std::int64_t pieces_per_turn_ = 0;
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

template <Reading kReading, bool kInTurns, int kRows, int kVectors, bool kCopies = false>
HWY_INLINE void micro_kernel(const GemmArgs& args, const Panel& panel, std::int64_t first_row,
                             std::int64_t rows, Turns turns, PanelPrefetcher<kVectors * kLanes>& prefetcher) {
  const FirstLanes last_lanes{panel.columns.size() - (kVectors - 1) * kLanes};
  const auto a = locate_rows<kRows>(args.a.data + (kReading == Reading::per_column ? panel.columns.begin : 0),
                                    args.a.rows, first_row, rows);
  const auto c = locate_rows<kRows>(args.c.data + panel.columns.begin, args.c.rows, first_row, rows);
  Floats sums[kRows][kVectors];
#pragma GCC unroll 6
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) sums[r][v] = splat(0);
  }

  const std::int64_t* const offsets = args.a.depth.offsets();
  const std::int64_t stride = args.a.depth.stride();
  const float* panel_row = panel.data;
  std::int64_t offset = 0;
  const auto prefetch_row = [&](std::int64_t row) HWY_ATTR __attribute__((always_inline)) {
#pragma GCC unroll 4
    for (std::int64_t j = 0; j < kVectors * kLanes; j += kLineElements) hwy::Prefetch(c[row] + j);
  };
  std::int64_t step = 0;
  const auto add_steps_until = [&](std::int64_t end) HWY_ATTR __attribute__((always_inline)) {
    for (; step < end; ++step, offset += stride) {
      if (kReading == Reading::listed || kReading == Reading::per_column) offset = offsets[step];
      // Hides the offset's pattern, so that the rows share one index instead of each getting arithmetic of
      // its own.
      asm("" : "+r"(offset));
      Floats b[kVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) b[v] = hn::LoadU(kFloats, panel_row + v * kLanes);
      panel_row += panel.stride;
      if constexpr (kCopies) {
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v)
          hn::Store(b[v], kFloats, panel.copy + step * kPanelColumns + v * kLanes);
      }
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
  };
  if constexpr (kInTurns) {
    for (std::int64_t row = 0; step < args.depth;) {
      prefetcher.advance();
      for (const std::int64_t end = std::min<std::int64_t>(row + turns.rows, kRows); row < end; ++row) {
        prefetch_row(row);
        if (kReading != Reading::strided || !panel.is_first_to_read_a) continue;
        const float* const in_next_tile = a[0] + (kRows + row) * args.a.rows.stride();
        for (std::int64_t j = 0; j < args.depth; j += kLineElements)
          __builtin_prefetch(in_next_tile + j, 0, 2);
      }
      add_steps_until(std::min(step + turns.steps, args.depth));
    }
  } else {
    prefetcher.advance();
    // A shorter tile would end before the prefetched lines of `c` arrive.
    if (args.depth >= Turns::kShortestDepth / 2) {
#pragma GCC unroll 6
      for (int r = 0; r < kRows; ++r) prefetch_row(r);
    }
    add_steps_until(args.depth);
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

/// Takes a panel of `kVectors` through all rows.
template <Reading kReading, int kVectors, bool kInTurns>
HWY_NOINLINE void sweep(const GemmArgs& whole, const Panel& part) {
  // Vector stores may alias anything but locals.
  const GemmArgs args = whole;
  Panel panel = part;
  const Turns turns = kInTurns ? Turns::of(args.depth) : Turns{};
  constexpr bool kIsPaired = kReading == Reading::paired || kReading == Reading::paired_natively;
  GemmArgs::Right next = args.b;
  next.data = panel.columns.end < args.columns ? column_of(args.b, panel.columns.end) : args.b.next;
  PanelPrefetcher<kVectors * kLanes> prefetcher(panel.next_strip != nullptr ? *panel.next_strip : next,
                                                (kIsPaired ? 2 : 1) * args.depth,
                                                turns.count * ceil_div(args.rows, kTileRows));
  std::int64_t row = 0;
  if constexpr (kReading == Reading::strided && kVectors == kTileVectors) {
    if (panel.copy != nullptr) {
      micro_kernel<kReading, kInTurns, kTileRows, kVectors, true>(args, panel, 0, kTileRows, turns,
                                                                  prefetcher);
      panel.data = panel.copy;
      panel.stride = kPanelColumns;
      row = kTileRows;
    }
  }
  while (row < args.rows) {
    const std::int64_t left = args.rows - row;
    // Two rows have too few sums to keep the FMA units busy, so eight are cut into four and four.
    if (left == 5 || left == 6 || left > 8) {
      micro_kernel<kReading, kInTurns, kTileRows, kVectors>(
          args, panel, row, std::min<std::int64_t>(left, kTileRows), turns, prefetcher);
      row += kTileRows;
    } else if (left > 2) {
      micro_kernel<kReading, kInTurns, 4, kVectors>(args, panel, row, std::min<std::int64_t>(left, 4), turns,
                                                    prefetcher);
      row += 4;
    } else {
      micro_kernel<kReading, kInTurns, 2, kVectors>(args, panel, row, left, turns, prefetcher);
      row += 2;
    }
  }
}

inline bool pays_to_take_turns(const GemmArgs& args) {
  // Contiguous panels leave a few tiles little to ask for, and the turns of a narrow tile are short.
  const bool has_little_to_fetch = kTileVectors == 2 && args.rows <= 4 * kTileRows &&
                                   args.b.column_stride == 1 && args.b.depth.stride() == kPanelColumns;
  return args.depth >= Turns::kShortestDepth && !has_little_to_fetch;
}

template <Reading kReading, int kVectors = kTileVectors>
void macro_kernel(const GemmArgs& args, const Panel& panel) {
  if constexpr (kVectors > 1) {
    if (panel.columns.size() <= (kVectors - 1) * kLanes)
      return macro_kernel<kReading, kVectors - 1>(args, panel);
  }
  if constexpr (kReading != Reading::per_column) {
    if (pays_to_take_turns(args)) return sweep<kReading, kVectors, true>(args, panel);
  }
  sweep<kReading, kVectors, false>(args, panel);
}

}  // namespace shoal::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
