#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#include "base/fail.h"
#include "shoal/dtype.h"

namespace shoal::detail {

template <class T>
constexpr T ceil_div(T value, std::type_identity_t<T> divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
constexpr T round_up(T value, std::type_identity_t<T> multiple) {
  return ceil_div(value, multiple) * multiple;
}

constexpr bool is_half(DType dtype) { return dtype == DType::bf16 || dtype == DType::f16; }

// The 16-bit floats, as their bits. Narrowing rounds to the nearest even value.
inline float bf16_to_float(std::uint16_t bits) { return std::bit_cast<float>(std::uint32_t{bits} << 16); }
inline std::uint16_t float_to_bf16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t rounded = std::isnan(value) ? bits | 0x400000U : bits + 0x7FFFU + ((bits >> 16) & 1U);
  return static_cast<std::uint16_t>(rounded >> 16);
}
float f16_to_float(std::uint16_t bits);
std::uint16_t float_to_f16(float value);

/// static_cast, except that floats saturate at an integer's limits and NaN becomes 0.
template <class To, class From>
To saturating_cast(From value) {
  if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To>) {
    using Limits = std::numeric_limits<To>;
    if (std::isnan(value)) return 0;
    if (value <= static_cast<From>(Limits::min())) return Limits::min();
    if (value >= static_cast<From>(Limits::max())) return Limits::max();
  }
  return static_cast<To>(value);
}

/// The type in which arithmetic on T wraps around instead of overflowing.
template <class T>
using Wrapping =
    typename std::conditional_t<std::is_integral_v<T>, std::make_unsigned<T>, std::type_identity<T>>::type;

/// The fixed order of every sum over shards or devices, ((0+1)+(2+3))+...: of `count` terms, two or more,
/// this many form the left operand.
constexpr std::int64_t pairwise_left_count(std::int64_t count) {
  return static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(count - 1)));
}

/// Calls `function(T{})` with the C++ type that stores `dtype`; a boolean is a std::uint8_t. The 16-bit
/// floats have no such type: the engine widens them to f32 around ops that compute.
template <class Function>
decltype(auto) visit_dtype(DType dtype, Function&& function) {
  switch (dtype) {
    case DType::boolean:
    case DType::u8:
      return function(std::uint8_t{});
    case DType::u32:
      return function(std::uint32_t{});
    case DType::i32:
      return function(std::int32_t{});
    case DType::i64:
      return function(std::int64_t{});
    case DType::f32:
      return function(float{});
    case DType::f64:
      return function(double{});
    default:
      fail<Error>("internal error: {} has no C++ type", name_of(dtype));
  }
}

/// Calls `function(T{})` with the unsigned type of the dtype's size, for code that only moves elements.
template <class Function>
decltype(auto) visit_size(DType dtype, Function&& function) {
  switch (size_of(dtype)) {
    case 1:
      return function(std::uint8_t{});
    case 2:
      return function(std::uint16_t{});
    case 4:
      return function(std::uint32_t{});
    default:
      return function(std::uint64_t{});
  }
}

/// Writes `number` as one element of `dtype`.
template <class Number>
void encode_number(Number number, DType dtype, void* element) {
  const auto write = [&](auto value) { std::memcpy(element, &value, sizeof(value)); };
  if (is_half(dtype))
    return write((dtype == DType::bf16 ? float_to_bf16 : float_to_f16)(static_cast<float>(number)));
  visit_dtype(dtype, [&]<class T>(T /*tag*/) { write(saturating_cast<T>(number)); });
}

}  // namespace shoal::detail
