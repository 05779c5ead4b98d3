// Products with a matrix of weights that may be stored in 16 bits; see compile/weights.h.
//
// A step of generating text multiplies a few rows with every weight of a model, so its speed is that of
// memory. The rowwise kernel therefore reads each weight once, where it lies, and widens it in a register.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "backend/cpu/dispatch.h"
#include "backend/cpu/ranges.h"
#include "base/numeric.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/weight_products.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shoal::detail::cpu::HWY_NAMESPACE {
namespace {

/// Each element of the result is summed in an order that follows from the depth and the weights' layout
/// alone.
template <class Weight>
class RowwiseMatmul final : public Kernel {
 public:
  explicit RowwiseMatmul(const KernelSpec& spec)
      : rows_(spec.inputs[0].shape[0]),
        depth_(spec.inputs[0].shape[1]),
        columns_(spec.inputs[1].shape[1]),
        by_columns_(spec.inputs[1].strides[1] != 1),
        stride_(spec.inputs[1].strides[by_columns_ ? 1 : 0]),
        slabs_(depth_,
               by_columns_ ? depth_ : std::max(ceil_div(depth_, kMostSlabs), kTaskElements / columns_),
               kStepsAtOnce) {}

  [[nodiscard]] std::size_t scratch_bytes() const override {
    return static_cast<std::size_t>((slabs_.count() - 1) * rows_ * columns_) * sizeof(float);
  }

  void run(const KernelCall& call) const override {
    const Team& team = call.context.team;
    // No cut of the columns changes a bit, so this one may follow the threads.
    const std::int64_t share =
        by_columns_ ? kTaskElements * kMostSlabs / depth_ : ceil_div(columns_ * slabs_.count(), team.size());
    const Ranges columns(columns_, share, kLine);
    const auto sums_of = [&](std::int64_t slab) {
      return slab == 0 ? call.output<float>(0)
                       : reinterpret_cast<float*>(call.scratch) + (slab - 1) * rows_ * columns_;
    };
    team.parallel_for(slabs_.count() * columns.count(), [&](std::int64_t task) {
      const std::int64_t slab = task / columns.count();
      const Operands at{call.input<float>(0), call.input<Weight>(1), sums_of(slab)};
      const Range own = columns[task % columns.count()];
      by_columns_ ? take_dots(at, own) : add_scaled_rows(at, slabs_[slab], own);
    });
    if (slabs_.count() == 1) return;
    Ranges::of_tasks(team, rows_ * columns_, slabs_.count()).run(team, [&](Range part) {
      for (std::int64_t slab = 1; slab < slabs_.count(); ++slab) add_up(sums_of(0), sums_of(slab), part);
    });
  }

 private:
  struct Operands {
    const float* x;
    const Weight* weights;
    float* result;
  };

  /// The weights in a cache line.
  static constexpr std::int64_t kLine = 64 / sizeof(Weight);
  /// Threads that share rows of weights by their columns each prefetch the others' too, which wastes a third
  /// of the bandwidth. So they first take slabs of whole rows, whose sums are added afterwards.
  static constexpr std::int64_t kMostSlabs = 4;
  static constexpr int kStepsAtOnce = 8;

  static void add_up(float* total, const float* more, Range part) {
    add_into(total + part.begin, more + part.begin, part.size());
  }

  /// For weights whose rows are contiguous.
  void add_scaled_rows(Operands at, Range steps, Range columns) const {
    for (std::int64_t row = 0; row < rows_; ++row)
      std::fill_n(at.result + row * columns_ + columns.begin, columns.size(), 0.0F);
    std::int64_t step = steps.begin;
    for (; step + kStepsAtOnce <= steps.end; step += kStepsAtOnce) add_steps<kStepsAtOnce>(at, step, columns);
    for (; step < steps.end; ++step) add_steps<1>(at, step, columns);
  }

  template <int kSteps>
  HWY_INLINE void add_steps(Operands at, std::int64_t first, Range columns) const {
    // Vector stores may alias anything but locals.
    const std::int64_t rows = rows_;
    const std::int64_t depth = depth_;
    const std::int64_t width = columns_;
    const std::int64_t stride = stride_;
    const Weight* const corner = at.weights + first * stride + columns.begin;
    for_each_vector(columns.size(), [=](std::int64_t j, auto lanes) HWY_ATTR {
      Floats weights[kSteps];
#pragma GCC unroll 8
      for (int i = 0; i < kSteps; ++i) {
        weights[i] = load_widened(corner + i * stride + j, lanes);
        // The runs are too short, and too many, for the hardware to foresee them.
        if (j % kLine == 0) __builtin_prefetch(corner + (i + kSteps) * stride + j);
      }
      for (std::int64_t row = 0; row < rows; ++row) {
        const float* const factors = at.x + row * depth + first;
        float* const to = at.result + row * width + columns.begin + j;
        Floats sum = lanes.load(to);
#pragma GCC unroll 8
        for (int i = 0; i < kSteps; ++i) sum = hn::MulAdd(splat(factors[i]), weights[i], sum);
        lanes.store(sum, to);
      }
    });
  }

  static constexpr int kTileColumns = kLanes == 16 ? 4 : 2;

  /// For weights whose columns are contiguous, as those of an embedding that is also the output layer.
  void take_dots(Operands at, Range columns) const {
    constexpr int kTileRows = kLanes == 16 ? 4 : 2;
    for (std::int64_t first = columns.begin; first < columns.end; first += kTileColumns) {
      const Range tile{first, std::min(first + kTileColumns, columns.end)};
      std::int64_t row = 0;
      for (; row + kTileRows <= rows_; row += kTileRows) dot_tile<kTileRows>(at, row, tile);
      for (; row < rows_; ++row) dot_tile<1>(at, row, tile);
    }
  }

  template <int kRows>
  HWY_INLINE void dot_tile(Operands at, std::int64_t first_row, Range columns) const {
    const Weight* starts[kTileColumns];
    Wide<16> sums[kTileColumns][kRows];
#pragma GCC unroll 4
    for (int c = 0; c < kTileColumns; ++c) {
      starts[c] = at.weights + std::min(columns.begin + c, columns.end - 1) * stride_;
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
        for (Floats& sum : sums[c][r]) sum = splat(0);
      }
    }
    const auto add_terms = [&](std::int64_t step, auto lanes, std::int64_t part) HWY_ATTR
        __attribute__((always_inline)) {
#pragma GCC unroll 4
          for (int c = 0; c < kTileColumns; ++c) {
            const Floats weight = load_widened(starts[c] + step, lanes);
            if (part == 0) __builtin_prefetch(starts[c] + 2 * kTileColumns * stride_ + step);
#pragma GCC unroll 4
            for (int r = 0; r < kRows; ++r)
              sums[c][r][part] =
                  hn::MulAdd(lanes.load(at.x + (first_row + r) * depth_ + step), weight, sums[c][r][part]);
          }
        };
    for_each_part<kVectorsOf<16>>(depth_, add_terms);
#pragma GCC unroll 4
    for (int c = 0; c < kTileColumns; ++c) {
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r) {
        if (c < columns.size())
          at.result[(first_row + r) * columns_ + columns.begin + c] = across<Sum>(sums[c][r]);
      }
    }
  }

  std::int64_t rows_, depth_, columns_;
  bool by_columns_;
  /// From one contiguous run of the weights to the next.
  std::int64_t stride_;
  Ranges slabs_;
};

KernelPtr bind_rowwise_matmul(const KernelSpec& spec) {
  const DType dtype = spec.inputs[1].dtype;
  if (!is_half(dtype)) return bind_kernel<RowwiseMatmul<float>>(spec);
  return dtype == DType::bf16 ? bind_kernel<RowwiseMatmul<hwy::bfloat16_t>>(spec)
                              : bind_kernel<RowwiseMatmul<hwy::float16_t>>(spec);
}

}  // namespace
}  // namespace shoal::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::detail::cpu {
namespace {

HWY_EXPORT(bind_rowwise_matmul);

bool are_weights_in_runs(std::size_t input, const Layout& layout) {
  return input == 1 && (layout.strides[0] == 1 || layout.strides[1] == 1);
}

const Registration kRowwiseMatmul({"rowwise_matmul", SHOAL_BIND_BEST(bind_rowwise_matmul), nullptr,
                                   are_weights_in_runs});
// The GEMM widens its right operand as it packs it.
const Registration kWideningMatmul({"widening_matmul",
                                    [](const KernelSpec& spec) { return find_kernel("matmul")->bind(spec); },
                                    nullptr, are_weights_in_runs});

}  // namespace
}  // namespace shoal::detail::cpu
#endif
