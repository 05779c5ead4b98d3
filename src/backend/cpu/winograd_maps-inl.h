// The maps of Winograd's F(2x2, 3x3) between pixels, weights and points. Vectors run along channels.

#if defined(SHOAL_CPU_WINOGRAD_MAPS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHOAL_CPU_WINOGRAD_MAPS_INL_H
#undef SHOAL_CPU_WINOGRAD_MAPS_INL_H
#else
#define SHOAL_CPU_WINOGRAD_MAPS_INL_H
#endif

#include <array>
#include <cstddef>
#include <cstdint>

#include "backend/cpu/lanes-inl.h"
#include "backend/cpu/ranges.h"
#include "shoal/shape.h"

HWY_BEFORE_NAMESPACE();
namespace shoal::detail::cpu::HWY_NAMESPACE {

inline constexpr std::int64_t kTaps = 9;
inline constexpr std::int64_t kPoints = 16;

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
  for_each_vector(channels, [=](std::int64_t channel, auto lanes) HWY_ATTR {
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
    constexpr std::int64_t kTilesAhead = 2;
    for_each_square<kSide>(tiles, images, data, zeros, [&](std::int64_t row, const auto& square) HWY_ATTR {
      // The hardware does not foresee the two new columns of the tiles that follow.
      for (std::size_t y = 0; y < kSide; ++y) {
        for (std::size_t x = kSide - 2; x < kSide; ++x) {
          for (std::int64_t j = 0; j < channels; j += kLineElements)
            __builtin_prefetch(square[y * kSide + x] + 2 * kTilesAhead * images.channels() + j);
        }
      }
      map_square<kSide, 4, kMap>(square, points.moved_by(row * channels), channels);
    });
  }

 private:
  std::int64_t down_;
  std::int64_t across_;
  std::int64_t count_;
};

}  // namespace shoal::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
