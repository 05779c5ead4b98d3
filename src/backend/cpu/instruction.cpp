// Every elementwise op for every dtype, as loops that the compiler vectorises where it can. In f32, those
// that are hot or that a C library would round in its own way are links of a chain instead.

#include "backend/cpu/instruction.h"

#include <cmath>
#include <cstring>
#include <limits>
#include <numbers>
#include <type_traits>
#include <utility>

#include "base/numeric.h"

namespace shoal::detail::cpu {
namespace {

template <auto kFunction, class Result, class... Operands, std::size_t... kIndices>
void map(const std::byte* const* operands, std::byte* result, std::int64_t count,
         std::index_sequence<kIndices...> /*indices*/) {
  [&](const Operands*... inputs) {
    auto* outputs = reinterpret_cast<Result*>(result);
#pragma omp simd
    for (std::int64_t i = 0; i < count; ++i) outputs[i] = static_cast<Result>(kFunction(inputs[i]...));
  }(reinterpret_cast<const Operands*>(operands[kIndices])...);
}

template <auto kFunction, class Result, class... Operands>
void loop(const std::byte* const* operands, std::byte* result, std::int64_t count) {
  map<kFunction, Result, Operands...>(operands, result, count, std::index_sequence_for<Operands...>{});
}

template <class T>
void copy(const std::byte* const* operands, std::byte* result, std::int64_t count) {
  if (result != operands[0]) std::memcpy(result, operands[0], count * sizeof(T));
}

template <class T>
constexpr bool is_negative(T x) {
  return std::is_signed_v<T> && T{} > x;
}

template <class T>
T negate(T x) {
  return static_cast<T>(-static_cast<Wrapping<T>>(x));
}

template <class T>
T larger(T a, T b) {
  return a > b || std::isnan(a) ? a : b;
}

template <class T>
T smaller(T a, T b) {
  return a < b || std::isnan(a) ? a : b;
}

template <class T>
T sign(T x) {
  if (x > 0) return 1;
  return is_negative(x) ? static_cast<T>(-1) : x;
}

template <class T>
T shift_right(T x, Wrapping<T> count) {
  if (count < 8 * sizeof(T)) return x >> count;
  return is_negative(x) ? static_cast<T>(-1) : 0;
}

template <class T>
T floor_remainder(T a, T b) {
  T rest{};
  if constexpr (std::is_floating_point_v<T>) {
    rest = std::fmod(a, b);
  } else if (b != 0 && !(is_negative(b) && b == static_cast<T>(-1))) {
    rest = a % b;
  }
  return rest != 0 && (rest > 0) != (b > 0) ? rest + b : rest;
}

template <class T>
T floor_quotient(T a, T b) {
  if constexpr (std::is_floating_point_v<T>) {
    // Not from `floor_remainder`, which is infinite where b is and has the other sign than a.
    const T rest = std::fmod(a, b);
    return b == 0 ? a / b : std::round((a - rest) / b) - (rest != 0 && (rest > 0) != (b > 0) ? 1 : 0);
  } else {
    if (b == 0) return 0;
    if (is_negative(b) && b == static_cast<T>(-1)) return negate(a);
    return a / b - (a % b != 0 && is_negative(a) != is_negative(b) ? 1 : 0);
  }
}

template <class T>
T power(T base, T exponent) {
  if constexpr (std::is_floating_point_v<T>) {
    return std::pow(base, exponent);
  } else {
    // A negative power of an integer rounds to 0, unless the base is 1 or -1.
    if (is_negative(exponent) && base != 1 && base != static_cast<T>(-1)) return 0;
    Wrapping<T> result = 1;
    auto factor = static_cast<Wrapping<T>>(base);
    for (auto bits = static_cast<Wrapping<T>>(exponent); bits != 0; bits >>= 1, factor *= factor) {
      if ((bits & 1U) != 0) result *= factor;
    }
    return static_cast<T>(result);
  }
}

/// Winitzki's estimate, refined by Halley's method. The tail is solved through erfc, which keeps its digits.
double inverse_erf(double y) {
  const double size = std::abs(y);
  if (!(size < 1))
    return size == 1 ? y * std::numeric_limits<double>::infinity() : std::numeric_limits<double>::quiet_NaN();
  constexpr double kShape = 0.147;
  const double log_rest = std::log((1 - size) * (1 + size));
  const double middle = 2 / (std::numbers::pi * kShape) + log_rest / 2;
  double x = std::sqrt(std::sqrt(middle * middle - log_rest / kShape) - middle);
  for (int round = 0; round < 4; ++round) {
    const double error = size < 0.5 ? std::erf(x) - size : (1 - size) - std::erfc(x);
    x -= error / (2 * std::numbers::inv_sqrtpi * std::exp(-x * x) + x * error);
  }
  return std::copysign(x, y);
}

template <class T>
Instruction any_number(std::string_view op) {
  using W = Wrapping<T>;
  using Flag = std::uint8_t;
  if (op == "add") return loop<[](W a, W b) { return a + b; }, W, W, W>;
  if (op == "subtract") return loop<[](W a, W b) { return a - b; }, W, W, W>;
  if (op == "multiply") return loop<[](W a, W b) { return a * b; }, W, W, W>;
  if (op == "negate") return loop<negate<T>, T, T>;
  if (op == "remainder") return loop<floor_remainder<T>, T, T, T>;
  if (op == "floor_divide") return loop<floor_quotient<T>, T, T, T>;
  if (op == "pow") return loop<power<T>, T, T, T>;
  if (op == "maximum") return loop<larger<T>, T, T, T>;
  if (op == "minimum") return loop<smaller<T>, T, T, T>;
  if (op == "sign") return loop<sign<T>, T, T>;
  if (op == "equal") return loop<[](T a, T b) { return a == b; }, Flag, T, T>;
  if (op == "not_equal") return loop<[](T a, T b) { return a != b; }, Flag, T, T>;
  if (op == "less") return loop<[](T a, T b) { return a < b; }, Flag, T, T>;
  if (op == "less_equal") return loop<[](T a, T b) { return a <= b; }, Flag, T, T>;
  return nullptr;
}

template <class T>
  requires std::is_integral_v<T>
Instruction by_kind(std::string_view op) {
  using W = Wrapping<T>;
  constexpr W kWidth = 8 * sizeof(T);
  if (op == "abs") return loop<[](T x) { return is_negative(x) ? negate(x) : x; }, T, T>;
  if (op == "bitwise_and") return loop<[](W a, W b) { return a & b; }, W, W, W>;
  if (op == "bitwise_or") return loop<[](W a, W b) { return a | b; }, W, W, W>;
  if (op == "bitwise_xor") return loop<[](W a, W b) { return a ^ b; }, W, W, W>;
  if (op == "left_shift") return loop<[](W x, W count) { return count < kWidth ? x << count : 0; }, W, W, W>;
  if (op == "right_shift") return loop<shift_right<T>, T, T, W>;
  return nullptr;
}

template <class T>
  requires std::is_floating_point_v<T>
Instruction by_kind(std::string_view op) {
  if (op == "divide") return loop<[](T a, T b) { return a / b; }, T, T, T>;
  if (op == "atan2") return loop<[](T y, T x) { return std::atan2(y, x); }, T, T, T>;
  if (op == "abs") return loop<[](T x) { return std::abs(x); }, T, T>;
  if (op == "floor") return loop<[](T x) { return std::floor(x); }, T, T>;
  if (op == "ceil") return loop<[](T x) { return std::ceil(x); }, T, T>;
  if (op == "round") return loop<[](T x) { return std::nearbyint(x); }, T, T>;
  if (op == "sqrt") return loop<[](T x) { return std::sqrt(x); }, T, T>;
  if (op == "rsqrt") return loop<[](T x) { return 1 / std::sqrt(x); }, T, T>;
  if (op == "exp") return loop<[](T x) { return std::exp(x); }, T, T>;
  if (op == "expm1") return loop<[](T x) { return std::expm1(x); }, T, T>;
  if (op == "log") return loop<[](T x) { return std::log(x); }, T, T>;
  if (op == "log1p") return loop<[](T x) { return std::log1p(x); }, T, T>;
  if (op == "sin") return loop<[](T x) { return std::sin(x); }, T, T>;
  if (op == "cos") return loop<[](T x) { return std::cos(x); }, T, T>;
  if (op == "tan") return loop<[](T x) { return std::tan(x); }, T, T>;
  if (op == "tanh") return loop<[](T x) { return std::tanh(x); }, T, T>;
  if (op == "erf") return loop<[](T x) { return std::erf(x); }, T, T>;
  if (op == "erfc") return loop<[](T x) { return std::erfc(x); }, T, T>;
  if (op == "erf_inv") return loop<inverse_erf, T, T>;
  return nullptr;
}

Instruction cast(DType from, DType to) {
  using Half = std::uint16_t;
  if (from == to) return copy_instruction(from);
  if (from == DType::f32 && is_half(to))
    return to == DType::bf16 ? loop<float_to_bf16, Half, float> : loop<float_to_f16, Half, float>;
  if (to == DType::f32 && is_half(from))
    return from == DType::bf16 ? loop<bf16_to_float, float, Half> : loop<f16_to_float, float, Half>;
  if (is_half(from) || is_half(to)) return nullptr;
  return visit_dtype(from, [&]<class From>(From /*tag*/) -> Instruction {
    if (to == DType::boolean) return loop<[](From x) { return x != 0; }, std::uint8_t, From>;
    return visit_dtype(
        to, []<class To>(To /*tag*/) -> Instruction { return loop<saturating_cast<To, From>, To, From>; });
  });
}

}  // namespace

Instruction copy_instruction(DType dtype) {
  return visit_size(dtype, []<class T>(T /*tag*/) -> Instruction { return copy<T>; });
}

Instruction find_instruction(std::string_view op, const Attributes& attributes, const Types& inputs) {
  if (inputs.empty()) return nullptr;
  const DType dtype = inputs.back().dtype;
  if (op == "cast") return cast(dtype, attributes.dtype("dtype"));
  if (op == "bitcast") return copy_instruction(dtype);
  if (op == "where" && dtype == DType::f32) return vector_choice();
  if (op == "where") {
    return visit_size(dtype, []<class T>(T /*tag*/) -> Instruction {
      return loop<[](std::uint8_t flag, T a, T b) { return flag != 0 ? a : b; }, T, std::uint8_t, T, T>;
    });
  }
  if (is_half(dtype)) return nullptr;
  return visit_dtype(dtype, [&]<class T>(T /*tag*/) {
    const Instruction general = any_number<T>(op);
    return general != nullptr ? general : by_kind<T>(op);
  });
}

}  // namespace shoal::detail::cpu
