// Makes an instruction of the fused loop from a function of vectors.

#if defined(SHOAL_CPU_VECTOR_LOOP_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHOAL_CPU_VECTOR_LOOP_INL_H
#undef SHOAL_CPU_VECTOR_LOOP_INL_H
#else
#define SHOAL_CPU_VECTOR_LOOP_INL_H
#endif

#include <array>
#include <cstring>
#include <utility>

#include "backend/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shoal::detail::cpu::HWY_NAMESPACE {

inline constexpr hn::ScalableTag<float> d;
using V = hn::Vec<decltype(d)>;

HWY_INLINE V all(double value) { return hn::Set(d, static_cast<float>(value)); }

/// What an instruction makes of its parameter, once for the whole tile.
struct Parameter {
  V value;
  V complement;
};

template <auto kFunction, std::size_t... kIndices>
HWY_INLINE void map(const std::byte* const* operands, float* result, std::int64_t count,
                    const Parameter& parameter, std::index_sequence<kIndices...> /*indices*/) {
  const std::array inputs{reinterpret_cast<const float*>(operands[kIndices])...};
  const auto lanes = static_cast<std::int64_t>(hn::Lanes(d));
  std::int64_t i = 0;
  for (; i + lanes <= count; i += lanes) {
    (prefetch_ahead(inputs[kIndices] + i), ...);
    prefetch_ahead(result + i);
    hn::StoreU(kFunction(parameter, hn::LoadU(d, inputs[kIndices] + i)...), d, result + i);
  }
  if (i == count) return;
  // The last elements take the same path as the others, through whole vectors on the stack.
  std::array<std::array<float, hn::MaxLanes(d)>, sizeof...(kIndices)> rest{};
  (std::memcpy(rest[kIndices].data(), inputs[kIndices] + i, (count - i) * sizeof(float)), ...);
  hn::StoreU(kFunction(parameter, hn::LoadU(d, rest[kIndices].data())...), d, rest[0].data());
  std::memcpy(result + i, rest[0].data(), (count - i) * sizeof(float));
}

template <auto kFunction, std::size_t kOperands>
void loop(const std::byte* const* operands, std::byte* result, std::int64_t count, double parameter) {
  map<kFunction>(operands, reinterpret_cast<float*>(result), count, {all(parameter), all(1 - parameter)},
                 std::make_index_sequence<kOperands>{});
}

using P = const Parameter&;

}  // namespace shoal::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
