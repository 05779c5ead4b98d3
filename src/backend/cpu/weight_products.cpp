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
    Ranges::of_tasks(rows_ * columns_, slabs_.count()).run(team, [&](Range part) {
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

  static constexpr int kTileColumns = 4;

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
    Floats sums[kTileColumns][kRows];
#pragma GCC unroll 4
    for (int c = 0; c < kTileColumns; ++c) {
      starts[c] = at.weights + std::min(columns.begin + c, columns.end - 1) * stride_;
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r) sums[c][r] = splat(0);
    }
    const auto add_terms = [&](std::int64_t step, auto lanes) HWY_ATTR __attribute__((always_inline)) {
#pragma GCC unroll 4
      for (int c = 0; c < kTileColumns; ++c) {
        const Floats weight = load_widened(starts[c] + step, lanes);
        __builtin_prefetch(starts[c] + 2 * kTileColumns * stride_ + step);
#pragma GCC unroll 4
        for (int r = 0; r < kRows; ++r)
          sums[c][r] = hn::MulAdd(lanes.load(at.x + (first_row + r) * depth_ + step), weight, sums[c][r]);
      }
    };
    for_each_vector(depth_, add_terms);
#pragma GCC unroll 4
    for (int c = 0; c < kTileColumns; ++c) {
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r) {
        if (c < columns.size())
          at.result[(first_row + r) * columns_ + columns.begin + c] = Sum::across(sums[c][r]);
      }
    }
  }

  std::int64_t rows_, depth_, columns_;
  bool by_columns_;
  /// From one contiguous run of the weights to the next.
  std::int64_t stride_;
  Ranges slabs_;
};

/// For a product that rounds its operands. It widens the weights into scratch memory, and leaves the rest to
/// matmul.
template <class Weight>
class WideningMatmul final : public Kernel {
 public:
  explicit WideningMatmul(const KernelSpec& spec) {
    const Layout& weights = spec.inputs[1];
    const int across = weights.strides[1] == 1 ? 0 : 1;
    runs_ = weights.shape[across];
    length_ = weights.shape[1 - across];
    stride_ = weights.strides[across];
    Layout widened = Layout::dense({DType::f32, weights.shape});
    widened.strides[across] = length_;
    widened.strides[1 - across] = 1;
    product_ =
        find_kernel("matmul")->bind({"matmul", spec.attributes, {spec.inputs[0], widened}, spec.outputs});
  }

  [[nodiscard]] std::size_t scratch_bytes() const override { return own_bytes() + product_->scratch_bytes(); }

  void run(const KernelCall& call) const override {
    Ranges::of_tasks(runs_, length_).run(call.context.team, [&](Range runs) {
      for (std::int64_t run = runs.begin; run < runs.end; ++run)
        widen(call.input<Weight>(1) + run * stride_, reinterpret_cast<float*>(call.scratch) + run * length_);
    });
    product_->run({std::array<const std::byte*, 2>{call.inputs[0], call.scratch}, call.outputs,
                   call.scratch + own_bytes(), call.context});
  }

 private:
  [[nodiscard]] std::size_t own_bytes() const {
    return static_cast<std::size_t>(round_up(runs_ * length_, kLineElements)) * sizeof(float);
  }

  void widen(const Weight* from, float* to) const {
    for_each_vector(length_, [=](std::int64_t j, auto lanes)
                                 HWY_ATTR { lanes.store(load_widened(from + j, lanes), to + j); });
  }

  std::int64_t runs_ = 0, length_ = 0, stride_ = 0;
  KernelPtr product_;
};

template <template <class> class Product>
KernelPtr bind_for_half(const KernelSpec& spec) {
  return spec.inputs[1].dtype == DType::bf16 ? bind_kernel<Product<hwy::bfloat16_t>>(spec)
                                             : bind_kernel<Product<hwy::float16_t>>(spec);
}

KernelPtr bind_rowwise_matmul(const KernelSpec& spec) {
  return is_half(spec.inputs[1].dtype) ? bind_for_half<RowwiseMatmul>(spec)
                                       : bind_kernel<RowwiseMatmul<float>>(spec);
}

KernelPtr bind_widening_matmul(const KernelSpec& spec) {
  return spec.attributes.find("operands") != nullptr ? bind_for_half<WideningMatmul>(spec)
                                                     : find_kernel("matmul")->bind(spec);
}

}  // namespace
}  // namespace shoal::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::detail::cpu {
namespace {

HWY_EXPORT(bind_rowwise_matmul);
HWY_EXPORT(bind_widening_matmul);

bool are_weights_in_runs(std::size_t input, const Layout& layout) {
  return input == 1 && (layout.strides[0] == 1 || layout.strides[1] == 1);
}

const Registration kRowwiseMatmul({"rowwise_matmul", SHOAL_BIND_BEST(bind_rowwise_matmul), nullptr,
                                   are_weights_in_runs});
const Registration kWideningMatmul({"widening_matmul", SHOAL_BIND_BEST(bind_widening_matmul), nullptr,
                                    are_weights_in_runs});

}  // namespace
}  // namespace shoal::detail::cpu
#endif
