// Loops over arrays of any length that neither read nor write past their end.

#if defined(SHOAL_CPU_LANES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHOAL_CPU_LANES_INL_H
#undef SHOAL_CPU_LANES_INL_H
#else
#define SHOAL_CPU_LANES_INL_H
#endif

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <type_traits>

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace shoal::detail::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using FloatTag = hn::ScalableTag<float>;
using Floats = hn::Vec<FloatTag>;
inline constexpr FloatTag kFloats;
/// The 32-bit elements in a vector.
inline constexpr std::int64_t kLanes = hn::MaxLanes(kFloats);
/// The 32-bit elements in a cache line.
inline constexpr std::int64_t kLineElements = 16;

HWY_INLINE Floats splat(float value) { return hn::Set(kFloats, value); }

inline constexpr std::int64_t kElementsAhead = 1024;

/// For a loop that walks through memory in order. The hardware's own prefetching falls behind when the loop
/// turns from one array to another every few lines. It is only a hint, so it may point past the array's end.
template <class T>
HWY_INLINE void prefetch_ahead(const T* position) {
  __builtin_prefetch(position + kElementsAhead);
}

/// Memory access to all lanes of a vector.
struct AllLanes {
  template <class T>
  HWY_INLINE hn::Vec<hn::ScalableTag<T>> load(const T* from) const {
    return hn::LoadU(hn::ScalableTag<T>(), from);
  }
  template <class T>
  HWY_INLINE void store(hn::Vec<hn::ScalableTag<T>> v, T* to) const {
    hn::StoreU(v, hn::ScalableTag<T>(), to);
  }
  [[nodiscard]] HWY_INLINE static Floats keep(Floats v, Floats /*others*/) { return v; }
};

/// Memory access to the first `count` lanes. The others load as zero.
struct FirstLanes {
  std::int64_t count;

  template <class T>
  HWY_INLINE hn::Vec<hn::ScalableTag<T>> load(const T* from) const {
    const hn::ScalableTag<T> d;
    // Highway does not promise that masked lanes are left alone on AVX2, but VMASKMOV does.
    if constexpr (HWY_MEM_OPS_MIGHT_FAULT && HWY_TARGET != HWY_AVX2) {
      std::array<T, kLanes> lanes{};
      std::copy_n(from, std::min(count, kLanes), lanes.data());
      return hn::LoadU(d, lanes.data());
    } else {
      return hn::MaskedLoad(hn::FirstN(d, static_cast<std::size_t>(count)), d, from);
    }
  }
  template <class T>
  HWY_INLINE void store(hn::Vec<hn::ScalableTag<T>> v, T* to) const {
    const hn::ScalableTag<T> d;
    if constexpr (HWY_MEM_OPS_MIGHT_FAULT) {
      std::array<T, kLanes> lanes;
      hn::StoreU(v, d, lanes.data());
      for (std::int64_t lane = 0; lane < kLanes; ++lane) {
        if (lane < count) to[lane] = lanes[lane];
      }
    } else {
      hn::BlendedStore(v, hn::FirstN(d, static_cast<std::size_t>(count)), d, to);
    }
  }
  /// `v` in the lanes that count and `others` in the rest.
  [[nodiscard]] HWY_INLINE Floats keep(Floats v, Floats others) const {
    return hn::IfThenElse(hn::FirstN(kFloats, static_cast<std::size_t>(count)), v, others);
  }
};

/// Calls body(index, lanes) for each vector of `count` elements. `lanes` is AllLanes, or FirstLanes for a
/// last, short one, so the body is written once and only the tail pays for masks.
template <class Body>
HWY_INLINE void for_each_vector(std::int64_t count, const Body& body) {
  std::int64_t index = 0;
  for (; index + kLanes <= count; index += kLanes) body(index, AllLanes{});
  if (index < count) body(index, FirstLanes{count - index});
}

/// A vector of f32, or of Highway's 16-bit floats as f32.
template <class Element>
HWY_INLINE Floats load_widened(const Element* from, AllLanes lanes) {
  if constexpr (std::is_same_v<Element, float>) {
    return lanes.load(from);
  } else {
    return hn::PromoteTo(kFloats, hn::LoadU(hn::Rebind<Element, FloatTag>(), from));
  }
}

template <class Element>
HWY_INLINE Floats load_widened(const Element* from, FirstLanes lanes) {
  if constexpr (std::is_same_v<Element, float>) {
    return lanes.load(from);
  } else {
    std::array<Element, kLanes> padded{};
    std::copy_n(from, std::min(lanes.count, kLanes), padded.data());
    return load_widened(padded.data(), AllLanes{});
  }
}

template <class Element>
HWY_INLINE float widened(Element x) {
  if constexpr (std::is_same_v<Element, float>) {
    return x;
  } else {
    return hn::GetLane(load_widened(&x, FirstLanes{1}));
  }
}

// Ways to combine values: an identity, and the operation on two vectors of any length.
struct Sum {
  static constexpr float kIdentity = 0;
  template <class V>
  HWY_INLINE V operator()(V a, V b) const {
    return hn::Add(a, b);
  }
};

/// The largest or the smallest value, or NaN if there is one. The hardware's own maximum may drop it.
template <bool kLargest>
struct Extreme {
  static constexpr float kIdentity = (kLargest ? -1 : 1) * std::numeric_limits<float>::infinity();
  template <class V>
  HWY_INLINE V operator()(V a, V b) const {
    return hn::IfThenElse(hn::Or(kLargest ? hn::Gt(a, b) : hn::Lt(a, b), hn::IsNaN(a)), a, b);
  }
};
using Maximum = Extreme<true>;
using Minimum = Extreme<false>;

/// The vectors that stand for one of `kWidth` lanes. A sum across lanes has the same bits on every
/// instruction set only if it has the same lanes. The scalar baseline, which has no FMA, differs anyway.
template <std::int64_t kWidth>
inline constexpr std::size_t kVectorsOf = kLanes == 1 ? 4 : kWidth / kLanes;
template <std::int64_t kWidth>
using Wide = std::array<Floats, kVectorsOf<kWidth>>;

template <class Combine, class D>
HWY_INLINE float across_vector([[maybe_unused]] D d, hn::Vec<D> v) {
#if HWY_TARGET != HWY_SCALAR
  if constexpr (hn::MaxLanes(D()) > 1) {
    const hn::Half<D> half;
    return across_vector<Combine>(half, Combine()(hn::LowerHalf(half, v), hn::UpperHalf(half, v)));
  }
#endif
  return hn::GetLane(v);
}

/// Combines the lower half of the lanes with the upper half, until one lane is left.
template <class Combine, std::size_t kVectors>
HWY_INLINE float across(std::array<Floats, kVectors> lanes) {
#pragma GCC unroll 4
  for (std::size_t half = kVectors / 2; half > 0; half /= 2) {
#pragma GCC unroll 4
    for (std::size_t i = 0; i < half; ++i) lanes[i] = Combine()(lanes[i], lanes[i + half]);
  }
  return across_vector<Combine>(kFloats, lanes[0]);
}

/// Like `for_each_vector`, with body(index, lanes, part), where vector number `part` of `kVectors` has the
/// turn.
template <std::size_t kVectors, class Body>
HWY_INLINE void for_each_part(std::int64_t count, const Body& body) {
  constexpr auto kParts = static_cast<std::int64_t>(kVectors);
  std::int64_t index = 0;
  for (; index + kParts * kLanes <= count; index += kParts * kLanes) {
#pragma GCC unroll 8
    for (std::int64_t part = 0; part < kParts; ++part) body(index + part * kLanes, AllLanes{}, part);
  }
#pragma GCC unroll 8
  for (std::int64_t part = 0; part < kParts; ++part, index += kLanes) {
    if (index < count) body(index, FirstLanes{count - index}, part);
  }
}

/// Combines term(index, lanes) over `count` elements. Element i goes to lane i mod 32, which also gives
/// enough chains to hide the latency of `Combine`.
template <class Combine, class Term>
HWY_INLINE float fold(std::int64_t count, const Term& term) {
  const Floats identity = splat(Combine::kIdentity);
  Wide<32> totals;
#pragma GCC unroll 8
  for (Floats& total : totals) total = identity;
  for_each_part<kVectorsOf<32>>(
      count, [&](std::int64_t index, auto lanes, std::int64_t part) HWY_ATTR __attribute__((always_inline)) {
        totals[part] = Combine()(totals[part], lanes.keep(term(index, lanes), identity));
      });
  return across<Combine>(totals);
}

template <class Combine>
HWY_INLINE float fold_array(const float* x, std::int64_t count) {
  return fold<Combine>(count, [x](std::int64_t i, auto lanes) HWY_ATTR { return lanes.load(x + i); });
}

HWY_INLINE float dot(const float* a, const float* b, std::int64_t count) {
  return fold<Sum>(count, [=](std::int64_t i, auto lanes)
                              HWY_ATTR { return hn::Mul(lanes.load(a + i), lanes.load(b + i)); });
}

/// Combines `out` with `rows` rows of `width` elements, `stride` apart, one after another. So the bits do not
/// depend on how many rows each call gets. It reads memory in order, four rows for each pass over `out`.
template <class Combine>
HWY_INLINE void fold_rows(const float* x, std::int64_t rows, std::int64_t stride, std::int64_t width,
                          float* out) {
  const Combine combine;
  const auto in_registers = [&]<std::size_t kVectors>(std::array<Floats, kVectors> totals) HWY_ATTR {
#pragma GCC unroll 4
    for (std::size_t v = 0; v < kVectors; ++v) totals[v] = hn::LoadU(kFloats, out + v * kLanes);
    for (; rows > 0; --rows, x += stride) {
#pragma GCC unroll 4
      for (std::size_t v = 0; v < kVectors; ++v)
        totals[v] = combine(totals[v], hn::LoadU(kFloats, x + v * kLanes));
    }
#pragma GCC unroll 4
    for (std::size_t v = 0; v < kVectors; ++v) hn::StoreU(totals[v], kFloats, out + v * kLanes);
  };
  // Narrow rows would each wait for the store of those before.
  if (width == 2 * kLanes) return in_registers(std::array<Floats, 2>());
  if (width == 4 * kLanes) return in_registers(std::array<Floats, 4>());
  for (; rows >= 4; rows -= 4, x += 4 * stride) {
    for_each_vector(width, [=](std::int64_t j, auto lanes) HWY_ATTR {
      Floats total = lanes.load(out + j);
#pragma GCC unroll 4
      for (std::int64_t row = 0; row < 4; ++row) total = combine(total, lanes.load(x + row * stride + j));
      lanes.store(total, out + j);
    });
  }
  for (; rows > 0; --rows, x += stride) {
    for_each_vector(width, [=](std::int64_t j, auto lanes) HWY_ATTR {
      lanes.store(combine(lanes.load(out + j), lanes.load(x + j)), out + j);
    });
  }
}

/// to[i] += from[i].
HWY_INLINE void add_into(float* to, const float* from, std::int64_t count) {
  for_each_vector(count, [=](std::int64_t i, auto lanes) HWY_ATTR {
    lanes.store(hn::Add(lanes.load(to + i), lanes.load(from + i)), to + i);
  });
}

/// to[i] = from[i] * factor.
HWY_INLINE void copy_scaled(float* to, const float* from, std::int64_t count, float factor) {
  for_each_vector(count, [=](std::int64_t i, auto lanes)
                             HWY_ATTR { lanes.store(hn::Mul(lanes.load(from + i), splat(factor)), to + i); });
}

}  // namespace shoal::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
