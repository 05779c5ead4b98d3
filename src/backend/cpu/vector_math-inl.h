// Transcendental functions of f32 vectors, within a few ulp. Denormal inputs and results count as zero.
//
// The coefficients are minimax fits of the relative error over the stated ranges.

#if defined(SHOAL_CPU_VECTOR_MATH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHOAL_CPU_VECTOR_MATH_INL_H
#undef SHOAL_CPU_VECTOR_MATH_INL_H
#else
#define SHOAL_CPU_VECTOR_MATH_INL_H
#endif

#include <cstdint>
#include <limits>

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace shoal::detail::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
inline constexpr float kLn2High = 0.693359375F;
inline constexpr float kLn2Low = -2.12194440e-4F;

/// first + x * (rest[0] + x * (rest[1] + ...)).
template <class D, class... Rest>
HWY_INLINE hn::Vec<D> polynomial(D d, hn::Vec<D> x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return hn::Set(d, first);
  } else {
    return hn::MulAdd(polynomial(d, x, rest...), x, hn::Set(d, first));
  }
}

template <class D>
HWY_INLINE hn::Vec<D> exp(D d, hn::Vec<D> x) {
  constexpr float kLowest = -87.33654F;   // The result is the smallest normal number.
  constexpr float kHighest = 88.722832F;  // The result is the largest finite one.
  constexpr float kLog2E = 1.44269504F;
  const hn::RebindToUnsigned<D> bits;

  // x = n ln 2 + r with |r| <= ln 2 / 2. Adding 1.5 * 2^23 rounds n and leaves it in the low bits.
  const auto rounder = hn::Set(d, 12582912.0F);
  const auto shifted = hn::MulAdd(x, hn::Set(d, kLog2E), rounder);
  const auto n = hn::Sub(shifted, rounder);
  const auto r = hn::NegMulAdd(n, hn::Set(d, kLn2Low), hn::NegMulAdd(n, hn::Set(d, kLn2High), x));
  const auto exp_r =
      polynomial(d, r, 1.0F, 1.0F, 0.49999994F, 0.166665211F, 0.041668389F, 0.00836873613F, 0.00138145604F);
  const auto result =
      hn::BitCast(d, hn::Add(hn::BitCast(bits, exp_r), hn::ShiftLeft<23>(hn::BitCast(bits, shifted))));

  const auto infinite_or_nan = hn::Add(x, hn::Set(d, std::numeric_limits<float>::infinity()));
  return hn::IfThenElse(hn::Le(x, hn::Set(d, kHighest)),
                        hn::IfThenElseZero(hn::Ge(x, hn::Set(d, kLowest)), result), infinite_or_nan);
}

template <class D>
HWY_INLINE hn::Vec<D> log(D d, hn::Vec<D> x) {
  using Limits = std::numeric_limits<float>;
  constexpr std::uint32_t kSqrtHalfBits = 0x3f3504f3;
  const hn::RebindToUnsigned<D> bits;
  const hn::RebindToSigned<D> integers;

  // x = 2^n (1 + f) with 1 + f in [sqrt(1/2), sqrt(2)).
  const auto offset = hn::Sub(hn::BitCast(bits, x), hn::Set(bits, kSqrtHalfBits));
  const auto n = hn::ConvertTo(d, hn::ShiftRight<23>(hn::BitCast(integers, offset)));
  const auto mantissa = hn::Add(hn::And(offset, hn::Set(bits, 0x7fffffU)), hn::Set(bits, kSqrtHalfBits));
  const auto f = hn::Sub(hn::BitCast(d, mantissa), hn::Set(d, 1.0F));
  const auto tail = polynomial(d, f, -0.499999911F, 0.333339512F, -0.250017554F, 0.199620679F, -0.165704906F,
                               0.14918004F, -0.143076777F, 0.0873495266F);
  const auto small_part = hn::MulAdd(hn::Mul(f, f), tail, hn::Mul(n, hn::Set(d, kLn2Low)));
  auto result = hn::MulAdd(n, hn::Set(d, kLn2High), hn::Add(f, small_part));

  result = hn::IfThenElse(hn::Lt(x, hn::Set(d, Limits::min())), hn::Set(d, -Limits::infinity()), result);
  result = hn::IfThenElse(hn::Lt(x, hn::Zero(d)), hn::Set(d, Limits::quiet_NaN()), result);
  return hn::IfThenElse(hn::Lt(x, hn::Set(d, Limits::infinity())), result, x);
}

/// A rational function on [-9, 9]; beyond that the result rounds to 1 in magnitude.
template <class D>
HWY_INLINE hn::Vec<D> tanh(D d, hn::Vec<D> x) {
  const auto one = hn::Set(d, 1.0F);
  const auto magnitude = hn::Abs(x);
  const auto square = hn::Mul(x, x);
  const auto above =
      polynomial(d, square, 1.0F, 0.133839726F, 0.00349898683F, 2.06611094e-5F, 1.34196085e-8F);
  const auto below = polynomial(d, square, 1.0F, 0.467172951F, 0.0258901715F, 3.29102331e-4F, 7.80464234e-7F);
  const auto ratio = hn::Div(hn::Mul(magnitude, above), below);
  const auto saturated = hn::Or(hn::Gt(magnitude, hn::Set(d, 9.0F)), hn::Gt(ratio, one));
  return hn::CopySignToAbs(hn::IfThenElse(saturated, one, ratio), x);
}

template <class D>
HWY_INLINE hn::Vec<D> sigmoid(D d, hn::Vec<D> x) {
  const auto one = hn::Set(d, 1.0F);
  return hn::Div(one, hn::Add(one, exp(d, hn::Neg(x))));
}

}  // namespace shoal::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
