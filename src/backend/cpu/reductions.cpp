// Reductions over adjacent axes.
//
// A long axis is reduced in blocks, and their results are reduced again. That tree depends on the shape
// alone, gives threads something to share, and keeps the rounding error of a sum from growing with its
// length.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <numeric>
#include <type_traits>
#include <vector>

#include "backend/cpu/dispatch.h"
#include "backend/cpu/ranges.h"
#include "backend/cpu/row_sums.h"
#include "base/numeric.h"
#include "runtime/axis_view.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/reductions.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shoal::detail::cpu::HWY_NAMESPACE {
namespace {

constexpr std::int64_t kBlockOfElements = 8192;
constexpr std::int64_t kBlockWidth = 256;

/// Reduces `count` rows of `width` elements, `stride` apart, to one row.
template <class T>
using BlockReducer = void (*)(const T* x, std::int64_t count, std::int64_t stride, std::int64_t width,
                              T* out);

struct Multiplication {
  static constexpr float kIdentity = 1;
  template <class V>
  HWY_INLINE V operator()(V a, V b) const {
    return hn::Mul(a, b);
  }
};

template <class Combine, class T>
constexpr T identity_of() {
  using Limits = std::numeric_limits<T>;
  if constexpr (std::is_integral_v<T> && std::is_same_v<Combine, Maximum>) {
    return Limits::lowest();
  } else if constexpr (std::is_integral_v<T> && std::is_same_v<Combine, Minimum>) {
    return Limits::max();
  } else {
    return static_cast<T>(Combine::kIdentity);
  }
}

template <class Combine, class T>
T combine_scalars(T a, T b) {
  if constexpr (std::is_same_v<Combine, Sum>) {
    return static_cast<T>(static_cast<Wrapping<T>>(a) + static_cast<Wrapping<T>>(b));
  } else if constexpr (std::is_same_v<Combine, Multiplication>) {
    return static_cast<T>(static_cast<Wrapping<T>>(a) * static_cast<Wrapping<T>>(b));
  } else {
    return (std::is_same_v<Combine, Maximum> ? a > b : a < b) || std::isnan(a) ? a : b;
  }
}

/// For `any` and `all` of a mask. Integers may be combined in any order, and so in vectors.
template <class Combine, class T>
T fold_bytes(const T* x, std::int64_t count) {
  constexpr std::int64_t kWidth = 32;
  std::array<T, kWidth> lanes{};
  lanes.fill(identity_of<Combine, T>());
  for (; count >= kWidth; count -= kWidth, x += kWidth) {
#pragma omp simd
    for (std::int64_t i = 0; i < kWidth; ++i) lanes[i] = combine_scalars<Combine>(lanes[i], x[i]);
  }
  const T whole =
      std::accumulate(lanes.begin(), lanes.end(), identity_of<Combine, T>(), combine_scalars<Combine, T>);
  return std::accumulate(x, x + count, whole, combine_scalars<Combine, T>);
}

template <class Combine, class T>
void reduce_block(const T* x, std::int64_t count, std::int64_t stride, std::int64_t width, T* out) {
  if constexpr (std::is_same_v<T, float>) {
    if (stride == 1) {
      *out = fold_array<Combine>(x, count);
    } else {
      std::fill_n(out, width, Combine::kIdentity);
      fold_rows<Combine>(x, count, stride, width, out);
    }
  } else if (sizeof(T) == 1 && stride == 1) {
    *out = fold_bytes<Combine>(x, count);
  } else {
    std::fill_n(out, width, identity_of<Combine, T>());
    for (std::int64_t row = 0; row < count; ++row) {
      for (std::int64_t j = 0; j < width; ++j) out[j] = combine_scalars<Combine>(out[j], x[row * stride + j]);
    }
  }
}

void sum_squares(const float* x, std::int64_t count, std::int64_t /*stride*/, std::int64_t /*width*/,
                 float* out) {
  *out = dot(x, x, count);
}

void sum_block(const float* x, std::int64_t count, std::int64_t stride, std::int64_t width, float* out) {
  reduce_block<Sum>(x, count, stride, width, out);
}

void add_rows_in_order(const float* x, std::int64_t rows, std::int64_t width, float* sums) {
  // As every op of a fused loop does, it prefetches the tile after the next.
  for (std::int64_t i = 0; i < rows * width; i += kLineElements) __builtin_prefetch(x + 2 * rows * width + i);
  fold_rows<Sum>(x, rows, width, width, sums);
}

/// One level of the tree: [outer, extent, inner] to [outer, blocks, inner].
struct Level {
  AxisView view;
  Ranges blocks;
  Ranges columns;
  /// An empty axis still has one block, which yields the identity.
  std::int64_t block_count;

  explicit Level(const AxisView& input)
      : view(input),
        blocks(input.inner == 1 ? Ranges(input.extent, kBlockOfElements, 64)
                                : blocks_of_rows(input.extent, input.inner)),
        columns(input.inner, kBlockWidth, kLineElements),
        block_count(std::max<std::int64_t>(blocks.count(), 1)) {}

  [[nodiscard]] std::int64_t output_size() const { return view.outer * block_count * view.inner; }
};

template <class T>
class Reduction final : public Kernel {
 public:
  /// `first` reads the input, and `rest` the results of blocks.
  Reduction(const AxisView& view, BlockReducer<T> first, BlockReducer<T> rest) : first_(first), rest_(rest) {
    levels_.emplace_back(view);
    while (levels_.back().block_count > 1) {
      partial_results_ += levels_.back().output_size();
      levels_.emplace_back(AxisView{view.outer, levels_.back().block_count, view.inner});
    }
  }

  [[nodiscard]] std::size_t scratch_bytes() const override { return partial_results_ * sizeof(T); }

  void run(const KernelCall& call) const override {
    const T* from = call.input<T>(0);
    T* spare = reinterpret_cast<T*>(call.scratch);
    for (const Level& level : levels_) {
      T* const to = &level == &levels_.back() ? call.output<T>(0) : spare;
      reduce_level(call.context.team, level, &level == &levels_.front() ? first_ : rest_, from, to);
      from = to;
      spare = to + level.output_size();
    }
  }

 private:
  static void reduce_level(const Team& team, const Level& level, BlockReducer<T> reduce, const T* from,
                           T* to) {
    const AxisView& view = level.view;
    const Ranges results = Ranges::of_tasks(team, view.outer * level.block_count,
                                            level.blocks.longest() * level.columns.longest());
    team.parallel_for(results.count() * level.columns.count(), [&](std::int64_t task) {
      const Range rows = results[task / level.columns.count()];
      const Range columns = level.columns[task % level.columns.count()];
      for (std::int64_t row = rows.begin; row < rows.end; ++row) {
        const Range block = level.blocks[row % level.block_count];
        reduce(from + (row / level.block_count * view.extent + block.begin) * view.inner + columns.begin,
               block.size(), view.inner, columns.size(), to + row * view.inner + columns.begin);
      }
    });
  }

  BlockReducer<T> first_;
  BlockReducer<T> rest_;
  std::vector<Level> levels_;
  std::size_t partial_results_ = 0;
};

template <class T>
BlockReducer<T> reducer_for(const KernelSpec& spec) {
  if (spec.op == "reduce_sum") return reduce_block<Sum, T>;
  if (spec.op == "reduce_prod") return reduce_block<Multiplication, T>;
  // The minimum of no booleans is 1, not the largest byte.
  if (spec.op == "reduce_min" && spec.inputs[0].dtype == DType::boolean)
    return reduce_block<Multiplication, T>;
  return spec.op == "reduce_max" ? reduce_block<Maximum, T> : reduce_block<Minimum, T>;
}

KernelPtr bind_reduction(const KernelSpec& spec) {
  const Shape& axes = spec.attributes.integers("axes");
  const AxisView view =
      AxisView::around(spec.inputs[0].shape, axes.empty() ? 0 : axes.front(), std::ssize(axes));
  return visit_dtype(spec.inputs[0].dtype, [&]<class T>(T) -> KernelPtr {
    return std::make_unique<Reduction<T>>(view, reducer_for<T>(spec), reducer_for<T>(spec));
  });
}

KernelPtr bind_sum_of_squares(const KernelSpec& spec) {
  return std::make_unique<Reduction<float>>(AxisView{.extent = spec.inputs[0].size()}, sum_squares,
                                            sum_block);
}

}  // namespace
}  // namespace shoal::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::detail::cpu {
namespace {

HWY_EXPORT(bind_reduction);
HWY_EXPORT(bind_sum_of_squares);
HWY_EXPORT(sum_block);
HWY_EXPORT(add_rows_in_order);

const Registration kSum({"reduce_sum", SHOAL_BIND_BEST(bind_reduction), over_adjacent_axes});
const Registration kProduct({"reduce_prod", SHOAL_BIND_BEST(bind_reduction), over_adjacent_axes});
const Registration kMaximum({"reduce_max", SHOAL_BIND_BEST(bind_reduction), over_adjacent_axes});
const Registration kMinimum({"reduce_min", SHOAL_BIND_BEST(bind_reduction), over_adjacent_axes});
const Registration kSumOfSquares({"sum_of_squares", SHOAL_BIND_BEST(bind_sum_of_squares), only_f32});

}  // namespace

void sum_rows(const Team& team, const float* x, std::int64_t rows, std::int64_t stride, std::int64_t width,
              float* out) {
  // A task takes whole cache lines.
  constexpr std::int64_t kLine = 16;
  Ranges::of_tasks(team, ceil_div(width, kLine), rows * kLine).run(team, [&](Range lines) {
    const std::int64_t first = lines.begin * kLine;
    HWY_DYNAMIC_DISPATCH(sum_block)(x + first, rows, stride, std::min(lines.end * kLine, width) - first,
                                    out + first);
  });
}

void add_rows(const float* x, std::int64_t rows, std::int64_t width, float* sums) {
  HWY_DYNAMIC_DISPATCH(add_rows_in_order)(x, rows, width, sums);
}

}  // namespace shoal::detail::cpu
#endif
