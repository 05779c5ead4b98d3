// Maximum and sum pooling with their gradients. Vectors run along the channels.

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "backend/cpu/dispatch.h"
#include "backend/cpu/ranges.h"
#include "backend/cpu/window.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/pooling.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shoal::detail::cpu::HWY_NAMESPACE {
namespace {

/// The pixels under one window, without those in the padding.
struct Cell {
  std::int64_t start;
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t row_stride;
  std::int64_t column_stride;
  /// That of the first lane.
  std::int64_t channel;
  /// The offsets in the input that this task may write to.
  Range own;
  /// How many elements ahead of a pixel to prefetch.
  std::int64_t ahead;

  [[nodiscard]] HWY_INLINE bool owns(std::int64_t offset) const {
    return offset >= own.begin && offset < own.end;
  }

  /// Calls visit(offset) for each pixel, in reading order.
  template <class Visit>
  HWY_INLINE void for_each_pixel(const Visit& visit) const {
    // The loops would cost more than the pixels of the smallest and most common window.
    if (rows == 2 && columns == 2) {
      visit(start);
      visit(start + column_stride);
      visit(start + row_stride);
      return visit(start + row_stride + column_stride);
    }
    for (std::int64_t row = 0; row < rows; ++row) {
      for (std::int64_t column = 0; column < columns; ++column)
        visit(start + row * row_stride + column * column_stride);
    }
  }
};

/// Gives a pixel of the input its share of a window's gradient.
template <bool kAccumulate, class Lanes>
HWY_INLINE void pass_on(const Cell& cell, Floats share, Lanes lanes, float* dx, std::int64_t input) {
  if constexpr (!kAccumulate) {
    lanes.store(share, dx + input);
  } else if (cell.owns(input)) {
    lanes.store(hn::Add(lanes.load(dx + input), share), dx + input);
  }
}

class Pooling : public Kernel {
 protected:
  /// From the shapes of the forward op.
  Pooling(const Attributes& attributes, const Shape& x, const Shape& y)
      : window_(Window::of(attributes, x, y, attributes.integers("window"))),
        images_(x[0]),
        channels_(x[3]) {}

  /// Whether every input lies under exactly one window.
  [[nodiscard]] bool is_partition() const {
    const auto divides = [](const WindowAxis& axis) {
      return axis.stride == axis.taps && axis.padding_before == 0 && axis.output * axis.taps >= axis.input;
    };
    return divides(window_.y) && divides(window_.x);
  }

  /// Calls body(cell, output offset, lanes) for each vector of each output pixel. A task takes whole images,
  /// or a band of one.
  ///
  /// A body that adds to pixels of the input's gradient gives that as `to_clear`, which starts as zeros.
  /// Windows may overlap, so a task then also visits the earlier ones that reach into its band, and writes
  /// only to what the cell `owns`.
  template <class Body>
  void for_each_window(const KernelCall& call, float* to_clear, const Body& body) const {
    const Team& team = call.context.team;
    const WindowAxis& y = window_.y;
    const std::int64_t row_size = window_.x.input * channels_;
    const Ranges groups = Ranges::of_tasks(team, images_, y.input * row_size);
    const Ranges bands = groups.count() >= team.width()
                             ? Ranges::whole(y.output)
                             : Ranges::of_tasks(team, y.output, y.stride * row_size);
    const std::int64_t band_count = std::max<std::int64_t>(bands.count(), 1);
    team.parallel_for(groups.count() * band_count, [&](std::int64_t task) HWY_ATTR {
      const Range images = groups[task / band_count];
      Range band = bands[task % band_count];
      const auto start_of = [&](std::int64_t position) {
        return std::clamp<std::int64_t>(y.source(position, 0), 0, y.input);
      };
      const Range rows{start_of(band.begin), band.end == y.output ? y.input : start_of(band.end)};
      if (to_clear != nullptr) band.begin = std::max<std::int64_t>(band.begin - (y.taps - 1) / y.stride, 0);
      for (std::int64_t image = images.begin; image < images.end; ++image) {
        const Range own{(image * y.input + rows.begin) * row_size, (image * y.input + rows.end) * row_size};
        if (to_clear != nullptr) std::fill(to_clear + own.begin, to_clear + own.end, 0.0F);
        walk_band(image, band, own, body);
      }
    });
  }

 private:
  static Range covered(const WindowAxis& axis, std::int64_t position) {
    return {std::max<std::int64_t>(axis.source(position, 0), 0),
            std::min(axis.source(position, axis.taps), axis.input)};
  }

  // Everything is copied to locals, which the compiler need not reload after each store.
  template <class Body>
  HWY_NOINLINE void walk_band(std::int64_t image, Range band, Range own, const Body body) const {
    const Window window = window_;
    const std::int64_t channels = channels_;
    const std::int64_t row_stride = window.x.input * channels;
    // A row of windows reads several rows of pixels side by side. If those are short, prefetching has to
    // reach a later row of windows.
    const std::int64_t step = window.y.stride * row_stride;
    const std::int64_t ahead = row_stride > 4 * kElementsAhead
                                   ? kElementsAhead
                                   : round_up(kElementsAhead, std::max<std::int64_t>(step, 1));
    std::int64_t output = (image * window.y.output + band.begin) * window.x.output * channels;
    for (std::int64_t y = band.begin; y < band.end; ++y) {
      const Range rows = covered(window.y, y);
      for (std::int64_t x = 0; x < window.x.output; ++x, output += channels) {
        const Range columns = covered(window.x, x);
        const std::int64_t corner =
            (image * window.y.input + rows.begin) * row_stride + columns.begin * channels;
        for_each_vector(channels, [&](std::int64_t channel,
                                      auto lanes) HWY_ATTR __attribute__((always_inline)) {
          body(Cell{corner + channel, rows.size(), columns.size(), row_stride, channels, channel, own, ahead},
               output + channel, lanes);
        });
      }
    }
  }

  Window window_;
  std::int64_t images_;
  std::int64_t channels_;
};

template <class Combine>
class Pool final : public Pooling {
 public:
  explicit Pool(const KernelSpec& spec)
      : Pooling(spec.attributes, spec.inputs[0].shape, spec.outputs[0].shape) {}

  void run(const KernelCall& call) const override {
    const auto* const x = call.input<float>(0);
    auto* const y = call.output<float>(0);
    for_each_window(
        call, nullptr,
        [=](const Cell& cell, std::int64_t output, auto lanes) HWY_ATTR __attribute__((always_inline)) {
          Floats result = splat(Combine::kIdentity);
          cell.for_each_pixel([&](std::int64_t input)
                                  HWY_ATTR { result = Combine()(result, lanes.load(x + input)); });
          lanes.store(result, y + output);
        });
  }
};

class MaxPoolGradient final : public Pooling {
 public:
  explicit MaxPoolGradient(const KernelSpec& spec)
      : Pooling(spec.attributes, spec.inputs[0].shape, spec.inputs[1].shape) {}

  [[nodiscard]] bool can_overwrite(std::size_t input, std::size_t /*output*/) const override {
    return input == 0 && is_partition();
  }

  void run(const KernelCall& call) const override {
    if (is_partition()) {
      route<false>(call);
    } else {
      route<true>(call);
    }
  }

 private:
  template <bool kAccumulate>
  void route(const KernelCall& call) const {
    const auto* const x = call.input<float>(0);
    const auto* const y = call.input<float>(1);
    const auto* const dy = call.input<float>(2);
    auto* const dx = call.output<float>(0);
    for_each_window(call, kAccumulate ? dx : nullptr,
                    [=](const Cell& cell, std::int64_t output, auto lanes) HWY_ATTR
                    __attribute__((always_inline)) {
                      const Floats maximum = lanes.load(y + output);
                      Floats unclaimed = lanes.load(dy + output);
                      cell.for_each_pixel([&](std::int64_t input) HWY_ATTR __attribute__((always_inline)) {
                        const Floats value = lanes.load(x + input);
                        const auto is_maximum = hn::Or(hn::Eq(value, maximum), hn::IsNaN(value));
                        const Floats share = hn::IfThenElseZero(is_maximum, unclaimed);
                        unclaimed = hn::IfThenZeroElse(is_maximum, unclaimed);
                        pass_on<kAccumulate>(cell, share, lanes, dx, input);
                      });
                    });
  }
};

using Choices = hn::Vec<hn::RebindToSigned<FloatTag>>;
constexpr hn::RebindToSigned<FloatTag> kChoices;

class ChoosingPool final : public Pooling {
 public:
  explicit ChoosingPool(const KernelSpec& spec)
      : Pooling(spec.attributes, spec.inputs[0].shape, spec.outputs[0].shape) {}

  void run(const KernelCall& call) const override {
    const auto* const x = call.input<float>(0);
    const auto* const biases = call.input<float>(1);
    auto* const y = call.output<float>(0);
    auto* const choices = call.output<std::int32_t>(1);
    for_each_window(
        call, nullptr,
        [=](const Cell& cell, std::int64_t output, auto lanes) HWY_ATTR __attribute__((always_inline)) {
          prefetch_ahead(y + output);
          prefetch_ahead(choices + output);
          const Floats bias = lanes.load(biases + cell.channel);
          Floats best = splat(Maximum::kIdentity);
          Choices choice = hn::Zero(kChoices);
          Choices place = choice;
          cell.for_each_pixel([&](std::int64_t input) HWY_ATTR __attribute__((always_inline)) {
            __builtin_prefetch(x + input + cell.ahead);
            const Floats value = hn::Add(lanes.load(x + input), bias);
            const auto stays = hn::Or(hn::Ge(best, value), hn::IsNaN(best));
            best = hn::IfThenElse(stays, best, value);
            choice = hn::IfThenElse(hn::RebindMask(kChoices, stays), choice, place);
            place = hn::Add(place, hn::Set(kChoices, 1));
          });
          const auto is_positive = hn::RebindMask(kChoices, hn::Gt(best, splat(0)));
          lanes.store(hn::IfThenZeroElse(hn::Le(best, splat(0)), best), y + output);
          lanes.store(hn::IfThenElse(is_positive, choice, hn::Set(kChoices, -1)), choices + output);
        });
  }
};

class Unpool final : public Pooling {
 public:
  explicit Unpool(const KernelSpec& spec)
      : Pooling(spec.attributes, spec.outputs[0].shape, spec.inputs[0].shape) {}

  void run(const KernelCall& call) const override {
    if (is_partition()) {
      route<false>(call);
    } else {
      route<true>(call);
    }
  }

 private:
  template <bool kAccumulate>
  void route(const KernelCall& call) const {
    const auto* const dy = call.input<float>(0);
    const auto* const choices = call.input<std::int32_t>(1);
    auto* const dx = call.output<float>(0);
    const auto spread = [=](const Cell& cell, std::int64_t output, auto lanes) HWY_ATTR
        __attribute__((always_inline)) {
          prefetch_ahead(dy + output);
          prefetch_ahead(choices + output);
          const Floats gradient = lanes.load(dy + output);
          const Choices choice = lanes.load(choices + output);
          Choices place = hn::Zero(kChoices);
          cell.for_each_pixel([&](std::int64_t input) HWY_ATTR __attribute__((always_inline)) {
            __builtin_prefetch(dx + input + cell.ahead);
            const Floats share = hn::IfThenElseZero(hn::RebindMask(kFloats, hn::Eq(choice, place)), gradient);
            pass_on<kAccumulate>(cell, share, lanes, dx, input);
            place = hn::Add(place, hn::Set(kChoices, 1));
          });
        };
    for_each_window(call, kAccumulate ? dx : nullptr, spread);
  }
};

class SumPoolGradient final : public Pooling {
 public:
  explicit SumPoolGradient(const KernelSpec& spec)
      : Pooling(spec.attributes, spec.outputs[0].shape, spec.inputs[0].shape) {}

  void run(const KernelCall& call) const override {
    const auto* const dy = call.input<float>(0);
    auto* const dx = call.output<float>(0);
    for_each_window(call, dx,
                    [=](const Cell& cell, std::int64_t output, auto lanes) HWY_ATTR
                    __attribute__((always_inline)) {
                      const Floats share = lanes.load(dy + output);
                      cell.for_each_pixel([&](std::int64_t input) HWY_ATTR __attribute__((always_inline)) {
                        pass_on<true>(cell, share, lanes, dx, input);
                      });
                    });
  }
};

KernelPtr bind_pooling(const KernelSpec& spec) {
  if (spec.op == "max_pool") return bind_kernel<Pool<Maximum>>(spec);
  if (spec.op == "sum_pool") return bind_kernel<Pool<Sum>>(spec);
  if (spec.op == "max_pool_choose") return bind_kernel<ChoosingPool>(spec);
  if (spec.op == "max_unpool") return bind_kernel<Unpool>(spec);
  return spec.op == "max_pool_grad" ? bind_kernel<MaxPoolGradient>(spec) : bind_kernel<SumPoolGradient>(spec);
}

}  // namespace
}  // namespace shoal::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::detail::cpu {
namespace {

HWY_EXPORT(bind_pooling);

const Registration kMaxPool({"max_pool", SHOAL_BIND_BEST(bind_pooling), only_f32});
const Registration kMaxPoolGradient({"max_pool_grad", SHOAL_BIND_BEST(bind_pooling), only_f32});
const Registration kChoosingPool({"max_pool_choose", SHOAL_BIND_BEST(bind_pooling), only_f32});
const Registration kUnpool({"max_unpool", SHOAL_BIND_BEST(bind_pooling), only_f32});
const Registration kSumPool({"sum_pool", SHOAL_BIND_BEST(bind_pooling), only_f32});
const Registration kSumPoolGradient({"sum_pool_grad", SHOAL_BIND_BEST(bind_pooling), only_f32});

}  // namespace
}  // namespace shoal::detail::cpu
#endif
