// 3x3 convolutions by Winograd's minimal filtering, F(2x2, 3x3) in Lavin and Gray (2016).
//
// A tile is 2x2 pixels of the result. Its 4x4 source pixels and the weights are each mapped to 16 points,
// which meet in 16 matrix products over the channels, and those are mapped back. The maps only add and halve,
// so the error stays near that of the definition, which larger tiles would not. Vectors run along channels.
//
// That saves 5 of 9 multiplications, and is chosen for a plain 3x3 window over 32 channels or more if the
// images are large enough. The choice never follows their number, so an image's bits do not depend on its
// batch. A zero weight hides a pixel only up to rounding, and an infinite pixel can give NaN.

#include "backend/cpu/winograd.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

#include "backend/cpu/dispatch.h"
#include "backend/cpu/gemm.h"
#include "backend/cpu/ranges.h"
#include "backend/cpu/shared_sum.h"
#include "backend/cpu/tiling.h"
#include "backend/cpu/window.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/winograd.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/transpose-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shoal::detail::cpu::HWY_NAMESPACE {
namespace {

constexpr std::int64_t kTaps = 9;
constexpr std::int64_t kPoints = 16;
/// The points of this many tiles stay in the second-level cache, and repay reading the weights.
constexpr std::int64_t kTilesAtOnce = 48;

template <std::size_t kCount>
using Line = std::array<Floats, kCount>;

// The maps along one axis. A gradient goes through the transpose of the forward map.
HWY_INLINE Line<4> from_source(const Line<4>& d) {
  return {hn::Sub(d[0], d[2]), hn::Add(d[1], d[2]), hn::Sub(d[2], d[1]), hn::Sub(d[3], d[1])};
}
HWY_INLINE Line<4> from_weights(const Line<3>& w) {
  const Floats ends = hn::Add(w[0], w[2]);
  return {w[0], hn::Mul(hn::Add(ends, w[1]), splat(0.5F)), hn::Mul(hn::Sub(ends, w[1]), splat(0.5F)), w[2]};
}
HWY_INLINE Line<3> to_weights(const Line<4>& p) {
  const Floats mean = hn::Mul(hn::Add(p[1], p[2]), splat(0.5F));
  return {hn::Add(p[0], mean), hn::Mul(hn::Sub(p[1], p[2]), splat(0.5F)), hn::Add(mean, p[3])};
}
HWY_INLINE Line<4> from_result(const Line<2>& y) {
  return {y[0], hn::Add(y[0], y[1]), hn::Sub(y[0], y[1]), y[1]};
}
HWY_INLINE Line<2> to_result(const Line<4>& p) {
  return {hn::Add(p[0], hn::Add(p[1], p[2])), hn::Add(hn::Sub(p[1], p[2]), p[3])};
}

/// Vectors of channels at even distances.
template <class T>
struct SpacedOf {
  T* first;
  std::int64_t stride;

  T* operator[](std::size_t index) const { return first + static_cast<std::int64_t>(index) * stride; }
  [[nodiscard]] SpacedOf moved_by(std::int64_t offset) const { return {first + offset, stride}; }
};
using Spaced = SpacedOf<float>;

/// Applies a map along both axes of a square. `from[i]` and `to[i]` point at its elements in reading order.
template <std::size_t kFrom, std::size_t kTo, Line<kTo> (*kMap)(const Line<kFrom>&), class From, class To>
HWY_INLINE void map_square(const From from, const To to, std::int64_t channels) {
  for_each_vector(channels, [&](std::int64_t channel, auto lanes) HWY_ATTR {
    std::array<Line<kTo>, kFrom> rows;
#pragma GCC unroll 4
    for (std::size_t y = 0; y < kFrom; ++y) {
      Line<kFrom> row;
#pragma GCC unroll 4
      for (std::size_t x = 0; x < kFrom; ++x) row[x] = lanes.load(from[y * kFrom + x] + channel);
      rows[y] = kMap(row);
    }
#pragma GCC unroll 4
    for (std::size_t x = 0; x < kTo; ++x) {
      Line<kFrom> column;
#pragma GCC unroll 4
      for (std::size_t y = 0; y < kFrom; ++y) column[y] = rows[y][x];
      const Line<kTo> mapped = kMap(column);
#pragma GCC unroll 4
      for (std::size_t y = 0; y < kTo; ++y) lanes.store(mapped[y], to[y * kTo + x] + channel);
    }
  });
}

/// A matrix for each point.
class Points {
 public:
  // The odd cache line keeps the matrices from falling on the same cache sets.
  Points(std::int64_t rows, std::int64_t columns)
      : stride_(round_up(rows * columns, 2 * kLineElements) + kLineElements) {}

  [[nodiscard]] std::int64_t size() const { return kPoints * stride_; }
  [[nodiscard]] Spaced at(float* memory) const { return {memory, stride_}; }

 private:
  std::int64_t stride_;
};

/// Images, and where the square of the first tile starts in them.
struct Images {
  Shape shape;
  std::int64_t top = 0;
  std::int64_t left = 0;

  [[nodiscard]] std::int64_t channels() const { return shape[3]; }
};

/// The tiles of a batch of results, in reading order.
class Tiles {
 public:
  explicit Tiles(const Shape& result)
      : down_(ceil_div(result[1], 2)), across_(ceil_div(result[2], 2)), count_(result[0] * down_ * across_) {}

  [[nodiscard]] std::int64_t count() const { return count_; }

  /// Calls visit(place in `tiles`, square) with the pixels of `images` from each tile's corner on. `outside`
  /// stands for those beyond the edge.
  template <std::int64_t kSide, class T, class Visit>
  HWY_INLINE void for_each_square(Range tiles, const Images& images, T* data, T* outside,
                                  const Visit& visit) const {
    const std::int64_t height = images.shape[1];
    const std::int64_t width = images.shape[2];
    const std::int64_t channels = images.channels();
    std::int64_t across = tiles.begin % across_;
    std::int64_t down = tiles.begin / across_ % down_;
    std::int64_t image = tiles.begin / across_ / down_;
    for (std::int64_t place = 0; place < tiles.size(); ++place) {
      std::array<T*, kSide * kSide> square{};
#pragma GCC unroll 16
      for (std::int64_t pixel = 0; pixel < kSide * kSide; ++pixel) {
        const std::int64_t y = images.top + 2 * down + pixel / kSide;
        const std::int64_t x = images.left + 2 * across + pixel % kSide;
        const bool inside = y >= 0 && y < height && x >= 0 && x < width;
        square[pixel] = inside ? data + ((image * height + y) * width + x) * channels : outside;
      }
      visit(place, square);
      if (++across < across_) continue;
      across = 0;
      if (++down < down_) continue;
      down = 0;
      ++image;
    }
  }

  /// Maps `channels` channels of each tile's square to a row of `points`.
  template <std::size_t kSide, Line<4> (*kMap)(const Line<kSide>&)>
  HWY_NOINLINE void to_points(Range tiles, const Images& images, const float* data, const float* zeros,
                              std::int64_t channels, Spaced points) const {
    for_each_square<kSide>(tiles, images, data, zeros, [=](std::int64_t row, const auto& square) HWY_ATTR {
      map_square<kSide, 4, kMap>(square, points.moved_by(row * channels), channels);
    });
  }

 private:
  std::int64_t down_;
  std::int64_t across_;
  std::int64_t count_;
};

float* thread_floats(std::int64_t count) {
  return reinterpret_cast<float*>(thread_scratch(count * sizeof(float)));
}

/// The forward op, or the input gradient: that reads the taps backwards, and swaps the two channel axes.
class Convolution final : public Kernel {
 public:
  Convolution(Images source, const Shape& result, bool backward)
      : source_(std::move(source)),
        result_{result},
        backward_(backward),
        tiles_(result),
        weights_(source_.channels(), kPanel),
        sources_(kTilesAtOnce, source_.channels()),
        results_(kTilesAtOnce, kPanel) {}

  [[nodiscard]] std::size_t scratch_bytes() const override {
    return panels() * weights_.size() * sizeof(float);
  }

  void run(const KernelCall& call) const override {
    const Team& team = call.context.team;
    const std::int64_t squares = ceil_div(source_.channels(), kLineElements);
    Ranges::of_tasks(team, panels() * squares, kPoints * kLineElements * kPanel).run(team, [&](Range parts) {
      for (std::int64_t part = parts.begin; part < parts.end; ++part) {
        const std::int64_t row = part % squares * kLineElements;
        map_weights(call, {row, std::min(row + kLineElements, source_.channels())}, part / squares * kPanel);
      }
    });
    constexpr std::int64_t kRowsOfKernel = 6;
    const Tiling tiling = Tiling{{tiles_.count(), kTilesAtOnce, kRowsOfKernel},
                                 Ranges::whole(result_.channels()),
                                 kRowsOfKernel,
                                 kPanel,
                                 kPanel}
                              .for_team(team, 1, kPoints * source_.channels());
    team.parallel_for(tiling.count(), [&](std::int64_t task) {
      convolve(call, tiling.rows_of(task), tiling.columns_of(task));
    });
  }

 private:
  /// The weights' points lie in panels of this many of the result's channels, which the GEMM need not pack.
  static constexpr std::int64_t kPanel = 64;

  [[nodiscard]] std::int64_t panels() const { return ceil_div(result_.channels(), kPanel); }
  [[nodiscard]] Spaced panel_from(const KernelCall& call, std::int64_t channel) const {
    return weights_.at(reinterpret_cast<float*>(call.scratch) + channel / kPanel * weights_.size());
  }

  /// Maps some rows of the panel that starts at the result's `channel`.
  void map_weights(const KernelCall& call, Range rows, std::int64_t channel) const {
    const std::int64_t depth = source_.channels();
    const std::int64_t width = std::min(kPanel, result_.channels() - channel);
    const std::int64_t tap_size = depth * result_.channels();
    SpacedOf<const float> taps{call.input<float>(1) + rows.begin * result_.channels() + channel, tap_size};
    std::int64_t row_stride = result_.channels();
    if (backward_) {
      const Spaced swapped{thread_floats(kTaps * kLineElements * kPanel), kLineElements * kPanel};
      for (std::int64_t tap = 0; tap < kTaps; ++tap) {
        transpose_block(call.input<float>(1) + (kTaps - 1 - tap) * tap_size + channel * depth + rows.begin,
                        Axis(depth), width, rows.size(), swapped[tap], Axis(kPanel));
      }
      taps = {swapped.first, swapped.stride};
      row_stride = kPanel;
    }
    const Spaced points = panel_from(call, channel).moved_by(rows.begin * kPanel);
    for (std::int64_t row = 0; row < rows.size(); ++row)
      map_square<3, 4, from_weights>(taps.moved_by(row * row_stride), points.moved_by(row * kPanel), width);
  }

  void convolve(const KernelCall& call, Range tiles, Range channels) const {
    const std::int64_t depth = source_.channels();
    float* const memory = thread_floats(sources_.size() + results_.size() + std::max(depth, kPanel));
    const Spaced sources = sources_.at(memory);
    const Spaced results = results_.at(memory + sources_.size());
    float* const outside = results[kPoints];
    std::fill_n(outside, depth, 0.0F);
    tiles_.to_points<4, from_source>(tiles, source_, call.input<float>(0), outside, depth, sources);
    for (std::int64_t channel = channels.begin; channel < channels.end; channel += kPanel) {
      const std::int64_t width = std::min(kPanel, channels.end - channel);
      const Spaced weights = panel_from(call, channel);
      for (std::int64_t point = 0; point < kPoints; ++point) {
        gemm({.rows = tiles.size(),
              .columns = width,
              .depth = depth,
              .a = {sources[point], depth, 1},
              .b = {weights[point], kPanel},
              .c = {results[point], kPanel}});
      }
      tiles_.for_each_square<2>(tiles, result_, call.output<float>(0) + channel, outside,
                                [=](std::int64_t row, const auto& square) HWY_ATTR {
                                  map_square<4, 2, to_result>(results.moved_by(row * kPanel), square, width);
                                });
    }
  }

  Images source_;
  Images result_;
  bool backward_;
  Tiles tiles_;
  Points weights_, sources_, results_;
};

/// A task sums the points of a block of weights over a share of the tiles.
class WeightGradient final : public Kernel {
 public:
  WeightGradient(Images source, const Shape& result)
      : source_(std::move(source)),
        result_{result},
        tiles_(result),
        runs_(tiles_.count(), kTilesAtOnce),
        blocks_{{source_.channels(), kInputsOfTask, kLineElements},
                {result_.channels(), kOutputsOfTask, kLineElements},
                kLineElements,
                2 * kLineElements},
        sum_(runs_.count(), kTaps * source_.channels() * result_.channels()) {}

  [[nodiscard]] std::size_t scratch_bytes() const override { return sum_.scratch_bytes(); }

  void run(const KernelCall& call) const override {
    const Tiling blocks = blocks_.for_team(call.context.team, sum_.shares().count(),
                                           kPoints * kTilesAtOnce * sum_.shares().longest());
    sum_.run(call, blocks.count(), [&](Range share, std::int64_t block, float* sums) {
      sum_share(call, share, blocks.rows_of(block), blocks.columns_of(block), sums);
    });
  }

 private:
  static constexpr std::int64_t kInputsOfTask = 64;
  static constexpr std::int64_t kOutputsOfTask = 128;

  void sum_share(const KernelCall& call, Range share, Range inputs, Range outputs, float* sums) const {
    const std::int64_t height = inputs.size();
    const std::int64_t width = outputs.size();
    const Points of_sources(kTilesAtOnce, height);
    const Points of_results(kTilesAtOnce, width);
    const Points of_weights(height, width);
    float* const memory =
        thread_floats(of_sources.size() + of_results.size() + of_weights.size() + std::max(height, width));
    const Spaced sources = of_sources.at(memory);
    const Spaced results = of_results.at(sources[kPoints]);
    const Spaced weights = of_weights.at(results[kPoints]);
    float* const zeros = weights[kPoints];
    std::fill_n(zeros, std::max(height, width), 0.0F);
    for (std::int64_t index = share.begin; index < share.end; ++index) {
      const Range tiles = runs_[index];
      tiles_.to_points<4, from_source>(tiles, source_, call.input<float>(0) + inputs.begin, zeros, height,
                                       sources);
      tiles_.to_points<2, from_result>(tiles, result_, call.input<float>(1) + outputs.begin, zeros, width,
                                       results);
      for (std::int64_t point = 0; point < kPoints; ++point) {
        gemm({.rows = height,
              .columns = width,
              .depth = tiles.size(),
              .a = {sources[point], 1, height},
              .b = {results[point], width},
              .c = {weights[point], width},
              .accumulate = index > share.begin});
      }
    }
    const Spaced taps{sums + outputs.begin, source_.channels() * result_.channels()};
    for (std::int64_t row = 0; row < height; ++row) {
      map_square<4, 3, to_weights>(weights.moved_by(row * width),
                                   taps.moved_by((inputs.begin + row) * result_.channels()), width);
    }
  }

  Images source_;
  Images result_;
  Tiles tiles_;
  Ranges runs_;
  Tiling blocks_;
  SharedSum sum_;
};

bool is_plain(const WindowAxis& axis) { return axis.taps == 3 && axis.stride == 1 && axis.dilation == 1; }

/// Channels repay mapping the pixels, and tiles the weights. Small images waste their tiles at the edges. The
/// weights' gradient is a sum over the batch anyway, so it may count the tiles of all images.
bool pays(const Shape& x, const Shape& y, bool of_weights) {
  constexpr std::int64_t kFewestChannels = 32;
  constexpr std::int64_t kShortestSide = 4;
  constexpr std::int64_t kUsualImages = 8;
  const std::int64_t channels = std::min(x[3], y[3]);
  const std::int64_t tiles = Tiles({of_weights ? y[0] : kUsualImages, y[1], y[2]}).count();
  return y[0] > 0 && channels >= kFewestChannels && std::min({x[1], x[2], y[1], y[2]}) >= kShortestSide &&
         tiles >= std::max(kTilesAtOnce, channels / (of_weights ? 8 : 2));
}

KernelPtr bind_if_it_pays(const KernelSpec& spec) {
  const bool of_input = spec.op == "conv_input_grad";
  const bool of_weights = spec.op == "conv_weight_grad";
  const Shape& x = of_input ? spec.outputs[0].shape : spec.inputs[0].shape;
  const Shape& weights = of_weights ? spec.outputs[0].shape : spec.inputs[1].shape;
  const Shape& y = of_input     ? spec.inputs[0].shape
                   : of_weights ? spec.inputs[1].shape
                                : spec.outputs[0].shape;
  const auto [down, across] = Window::of(spec.attributes, x, y, weights);
  if (!is_plain(down) || !is_plain(across) || spec.attributes.integer("groups") != 1 ||
      !pays(x, y, of_weights))
    return nullptr;
  if (of_input)
    return std::make_unique<Convolution>(Images{y, down.padding_before - 2, across.padding_before - 2}, x,
                                         true);
  const Images source{x, -down.padding_before, -across.padding_before};
  if (of_weights) return std::make_unique<WeightGradient>(source, y);
  return std::make_unique<Convolution>(source, y, false);
}

}  // namespace
}  // namespace shoal::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::detail::cpu {

HWY_EXPORT(bind_if_it_pays);

KernelPtr bind_winograd(const KernelSpec& spec) { return HWY_DYNAMIC_DISPATCH(bind_if_it_pays)(spec); }

}  // namespace shoal::detail::cpu
#endif
