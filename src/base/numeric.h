#pragma once

#include <cstdint>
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
float bf16_to_float(std::uint16_t bits);
float f16_to_float(std::uint16_t bits);
std::uint16_t float_to_bf16(float value);
std::uint16_t float_to_f16(float value);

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

}  // namespace shoal::detail
