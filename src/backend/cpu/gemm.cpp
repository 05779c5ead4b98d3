// The general matrix multiplication (GEMM) under matmul, convolution and attention. It cuts a product into
// blocks that fit the caches, and packs each panel of `b`, a few vectors wide, into the first-level cache for
// the macro-kernel.
//
// On one Zen 3 core it reaches 89 to 96 GFLOP/s where the sides are 256 to 3,072 long. That is within 4% of
// oneDNN 2.6, or ahead of it, so Shoal needs no BLAS.

#include "backend/cpu/gemm.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <utility>
#include <vector>

#include "backend/cpu/ranges.h"
#include "backend/cpu/simd.h"
#include "base/topology.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/gemm.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/micro_kernel-inl.h"
#include "backend/cpu/packing-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shoal::detail::cpu::HWY_NAMESPACE {
namespace {

// A sum starts anew with each panel, so this is part of the result, and the same on every instruction set.
constexpr std::int64_t kPanelDepth = 384;
// In bf16 the micro-kernel reads twice as fast, and has to find its panel in the first-level cache.
constexpr std::int64_t kPanelDepthInBf16 = 288;
constexpr std::int64_t kMostBlockRows = 1024;
// A part of `b` that spans no more than this stays in the first-level cache without being packed.
constexpr std::int64_t kCompactElements = 4096;

/// The part of `a` that meets every panel stays in the second-level cache. The narrow panels of AVX2 need
/// more rows to repay their packing, and then let it stream from the third.
std::int64_t block_elements() {
  constexpr std::int64_t kFewest = std::int64_t{HWY_TARGET == HWY_AVX2 ? 144 : 64} * 1024;
  static const auto l2_elements =
      static_cast<std::int64_t>(Topology::of_this_process().l2_bytes_per_core() / sizeof(float));
  return std::clamp(l2_elements * 2 / 5, kFewest, 4 * kFewest);
}

/// Packs `words` words of some columns of `b`.
template <Packing kPacking>
void pack_panel(const GemmArgs& block, Range columns, std::int64_t words, float* panel) {
  const GemmArgs::Right& b = block.b;
  const auto pack = [&]<class Weight>(Weight /*tag*/) {
    const Lines<Weight> lines{elements_of<Weight>(b) + columns.begin * b.column_stride, b.column_stride,
                              columns.size(), b.depth, block.depth};
    Packer<kPacking, PackedRows::steps, Weight>::pack(lines, words, panel, kPanelColumns);
  };
  b.dtype == DType::f32    ? pack(float{})
  : b.dtype == DType::bf16 ? pack(hwy::bfloat16_t{})
                           : pack(hwy::float16_t{});
}

/// Rows of f32 that are contiguous need no squares, which would cost more than the copy where the depth is
/// short.
void copy_panel(const GemmArgs& block, Range columns, float* panel) {
  const Axis depth = block.b.depth;
  const float* const corner = elements_of(block.b) + columns.begin;
  for (std::int64_t step = 0, steps = block.depth; step < steps; ++step, panel += kPanelColumns) {
    const float* const from = corner + depth[step];
    if (columns.size() == kPanelColumns) {
#pragma GCC unroll 4
      for (std::int64_t j = 0; j < kPanelColumns; j += kLanes)
        hn::Store(hn::LoadU(kFloats, from + j), kFloats, panel + j);
    } else {
      for_each_vector(columns.size(), [&](std::int64_t j, auto lanes)
                                          HWY_ATTR { hn::Store(lanes.load(from + j), kFloats, panel + j); });
    }
  }
}

/// One row is bound by reading `b`, which is fastest in memory order and not panel by panel.
void gemv(const GemmArgs args) {
  constexpr std::int64_t kColumnsAtOnce = 2048;
  HWY_ALIGN std::array<float, kColumnsAtOnce> memory;
  float* const sums = memory.data();
  const float* const a = args.a.data + args.a.rows[0];
  for (std::int64_t first = 0; first < args.columns; first += kColumnsAtOnce) {
    const std::int64_t columns = std::min(kColumnsAtOnce, args.columns - first);
    std::fill_n(sums, columns, 0.0F);
    const auto add_steps = [&](auto... steps) HWY_ATTR {
      for_each_vector(columns, [=](std::int64_t j, auto lanes) HWY_ATTR {
        Floats sum = lanes.load(sums + j);
        ((sum = hn::MulAdd(splat(steps.first), lanes.load(steps.second + j), sum)), ...);
        lanes.store(sum, sums + j);
      });
    };
    const auto at = [&](std::int64_t step) {
      return std::pair(a[args.a.depth[step]], elements_of(args.b) + args.b.depth[step] + first);
    };
    std::int64_t step = 0;
    for (; step + 4 <= args.depth; step += 4) add_steps(at(step), at(step + 1), at(step + 2), at(step + 3));
    for (; step < args.depth; ++step) add_steps(at(step));
    float* const c = args.c.data + args.c.rows[0] + first;
    args.accumulate ? add_into(c, sums, columns) : void(std::copy_n(sums, columns, c));
  }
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

/// With room for what packing and a tile kernel may touch beyond the last step.
using PanelMemory = std::array<float, (kPanelDepth + 1) * kPanelColumns + PairedBlock::kSideMultiple>;

/// Multiplies a block of `a` with every panel of `b`.
void gemm_block(const GemmArgs& block, bool is_packed) {
  constexpr std::int64_t kFewRows = 64;
  HWY_ALIGN_MAX PanelMemory panel;
  const bool is_listed = block.a.depth.offsets() != nullptr;
  const auto run = block.per_column ? &macro_kernel<Reading::per_column>
                   : is_listed      ? &macro_kernel<Reading::listed>
                                    : &macro_kernel<Reading::strided>;
  const bool has_rows = block.b.dtype == DType::f32 && block.b.column_stride == 1;
  const bool is_strided = has_rows && block.b.depth.offsets() == nullptr;
  // Packing pays only if several tiles read the panel, and it would not stay in the cache where it lies.
  const std::int64_t stride = block.b.depth.stride();
  const bool in_place = is_strided && (block.rows <= 2 * kTileRows || std::abs(stride) <= kPanelColumns ||
                                       block.depth * std::abs(stride) <= kCompactElements);
  // A few rows of `a` are mostly in the cache already, and their prefetches would hold up those of `b`.
  const bool prefetches_a = block.rows > kFewRows && !is_packed && block.a.depth.stride() == 1;
  for (std::int64_t first = 0; first < block.columns; first += kPanelColumns) {
    const Range columns{first, std::min(first + kPanelColumns, block.columns)};
    Panel source{columns, panel.data(), kPanelColumns};
    if (in_place && columns.size() % kLanes == 0) {
      source = {columns, elements_of(block.b) + first, stride};
    } else if (is_strided && !is_listed && columns.size() == kPanelColumns) {
      source = {columns, elements_of(block.b) + first, stride, panel.data()};
    } else if (has_rows) {
      copy_panel(block, columns, panel.data());
    } else {
      pack_panel<Packing::floats>(block, columns, block.depth, panel.data());
    }
    source.is_first_to_read_a = first == 0 && prefetches_a;
    run(block, source);
  }
}

/// Memory of the calling thread for a block of `a`, apart from `thread_scratch`.
float* block_memory(std::int64_t elements) {
  struct alignas(64) Line {
    std::array<float, kLineElements> elements;
  };
  thread_local std::vector<Line> lines;
  if (std::ssize(lines) * kLineElements < elements) lines.resize(ceil_div(elements, kLineElements));
  return lines.front().elements.data();
}

/// An odd number of cache lines, which spreads rows over all cache sets.
std::int64_t spread_stride(std::int64_t elements) {
  return (ceil_div(elements, kLineElements) | 1) * kLineElements;
}

/// Packs `words` words of `rows` of `a` into their place in the thread's copy of the block, and returns the
/// whole copy.
template <Packing kPacking>
GemmArgs::Left pack_rows(const GemmArgs& block, Range rows, std::int64_t words) {
  const std::int64_t stride = spread_stride(words);
  float* const copy = block_memory(round_up(block.rows, PairedBlock::kSideMultiple) * stride);
  const GemmArgs::Left a = part_of(block, rows, {0, block.depth}).a;
  Packer<kPacking, PackedRows::lines, float>::pack({a.data, a.rows, rows.size(), a.depth, block.depth}, words,
                                                   copy + rows.begin * stride, stride);
  return {copy, stride, 1};
}

/// Where a block of `a` lies transposed, a tile would use a third of each cache line. Long strides also crowd
/// the lines into a few cache sets, of the first level for the steps and of the second for the rows.
bool pays_to_pack(const GemmArgs& block) {
  constexpr std::int64_t kFewestColumns = 128;
  constexpr std::int64_t kLongStep = 128;
  constexpr std::int64_t kCrowdedRows = 2048;
  if (block.columns < kFewestColumns || block.per_column || block.depth < kLineElements ||
      block.rows < kLineElements)
    return false;
  const auto distance = [](Axis axis) { return std::abs(axis[1] - axis[0]); };
  return distance(block.a.rows) == 1
             ? distance(block.a.depth) >= kLongStep && block.a.rows.is_run(0, kLineElements)
             : block.a.depth.stride() == 1 && distance(block.a.rows) % kCrowdedRows == 0;
}

template <Packing kPacking>
void gemm_block_in_bf16(const GemmArgs& block) {
  HWY_ALIGN_MAX PanelMemory panel;
  GemmArgs pairs = block;
  pairs.depth = ceil_div(block.depth, 2);
  const std::int64_t words = round_up(pairs.depth, PairedBlock::kDepthMultiple);
  const auto multiply = [&](const GemmArgs& part, Range columns, const GemmArgs::Right* next_strip) {
    constexpr Reading kReading = kPacking == Packing::pairs ? Reading::paired : Reading::paired_natively;
    if (block.in_bf16->multiply == nullptr)
      return macro_kernel<kReading>(
          part,
          {.columns = columns, .data = panel.data(), .stride = kPanelColumns, .next_strip = next_strip});
    block.in_bf16->multiply({part.rows, columns.size(), part.depth, part.a.data, part.a.rows.stride(),
                             panel.data(), kPanelColumns, part.c.data + columns.begin, part.c.rows,
                             part.accumulate});
  };
  // Packing `a` would mostly wait for memory. So it meets the first panel in strips, each of which prefetches
  // the next.
  const GemmArgs::Left& a = block.a;
  const bool has_strips = block.in_bf16->multiply == nullptr && block.rows > 2 * kPanelColumns &&
                          a.rows.offsets() == nullptr && a.depth.offsets() == nullptr;
  const std::int64_t strip = has_strips ? kPanelColumns : block.rows;
  for (std::int64_t first = 0; first < block.columns; first += kPanelColumns) {
    const Range columns{first, std::min(first + kPanelColumns, block.columns)};
    pack_panel<kPacking>(block, columns, words, panel.data());
    if (first > 0) multiply(pairs, columns, nullptr);
    for (std::int64_t row = 0; first == 0 && row < block.rows; row += strip) {
      const Range rows{row, std::min(row + strip, block.rows)};
      pairs.a = pack_rows<kPacking>(block, rows, words);
      const GemmArgs::Right next_strip{rows.end < block.rows ? a.data + a.rows[rows.end] : nullptr, a.depth,
                                       a.rows.stride()};
      multiply(part_of(pairs, rows, {0, pairs.depth}), columns,
               next_strip.data != nullptr ? &next_strip : nullptr);
    }
  }
}

bool multiplies_pairs() {
#if HWY_TARGET == HWY_AVX3
  return __builtin_cpu_supports("avx512bf16") != 0;
#else
  return false;
#endif
}

void multiply_block(GemmArgs block) {
  if (block.in_bf16 != nullptr) {
#if HWY_TARGET == HWY_AVX3
    if (multiplies_pairs()) return gemm_block_in_bf16<Packing::pairs_natively>(block);
#endif
    return gemm_block_in_bf16<Packing::pairs>(block);
  }
  if (block.rows == 1 && block.b.dtype == DType::f32 && block.columns > kPanelColumns &&
      block.b.column_stride == 1 && !block.per_column)
    return gemv(block);
  const bool is_packed = pays_to_pack(block);
  if (is_packed) block.a = pack_rows<Packing::floats>(block, {0, block.rows}, block.depth);
  gemm_block(block, is_packed);
}

void gemm_blocked(const GemmArgs& args) {
  const std::int64_t terms = args.in_bf16 != nullptr ? 2 : 1;
  const std::int64_t panel_depth = args.in_bf16 != nullptr ? kPanelDepthInBf16 : kPanelDepth;
  if (args.depth <= panel_depth && args.rows * panel_depth <= block_elements()) return multiply_block(args);
  const Ranges steps(args.depth, panel_depth, terms * kLineElements);
  const Ranges rows(args.rows, std::min(terms * block_elements() / steps.longest(), kMostBlockRows),
                    8 * kTileRows);
  for (std::int64_t i = 0; i < rows.count(); ++i) {
    for (std::int64_t k = 0; k < steps.count(); ++k) {
      GemmArgs block = part_of(args, rows[i], steps[k]);
      if (k + 1 < steps.count()) {
        block.b.next = part_of(args, rows[i], steps[k + 1]).b.data;
      } else if (i + 1 < rows.count()) {
        block.b.next = args.b.data;
      }
      multiply_block(block);
    }
  }
}

float dot_of(const float* a, const float* b, std::int64_t count) { return dot(a, b, count); }

bool is_one_panel(std::int64_t depth, bool in_bf16) {
  return depth <= (in_bf16 ? kPanelDepthInBf16 : kPanelDepth);
}

std::int64_t columns_of_panel() { return kPanelColumns; }

}  // namespace
}  // namespace shoal::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::detail::cpu {

HWY_EXPORT(gemm_blocked);
HWY_EXPORT(columns_of_panel);
HWY_EXPORT(dot_of);
HWY_EXPORT(is_one_panel);
HWY_EXPORT(multiplies_pairs);

float dot_product(const float* a, const float* b, std::int64_t count) {
  return HWY_DYNAMIC_DISPATCH(dot_of)(a, b, count);
}

bool accumulates_last(std::int64_t depth, const Bf16Kernel* in_bf16) {
  return depth > 0 && HWY_DYNAMIC_DISPATCH(is_one_panel)(depth, in_bf16 != nullptr) &&
         (in_bf16 == nullptr || in_bf16->multiply == nullptr);
}

bool has_bf16_vectors() { return HWY_DYNAMIC_DISPATCH(multiplies_pairs)(); }

std::int64_t gemm_panel_columns() { return HWY_DYNAMIC_DISPATCH(columns_of_panel)(); }

void gemm(const GemmArgs& args) {
  if (args.depth > 0 && args.rows > 0) {
    HWY_DYNAMIC_DISPATCH(gemm_blocked)(args);
  } else if (!args.accumulate) {
    for (std::int64_t row = 0; row < args.rows; ++row) {
      std::fill_n(args.c.data + args.c.rows[row], args.columns, 0.0F);
    }
  }
}

}  // namespace shoal::detail::cpu
#endif
