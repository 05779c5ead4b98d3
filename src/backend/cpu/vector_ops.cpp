// The elementwise ops that are written in vectors. Formulas that are hot in every model, which are GELU and
// its gradient and the moments and the step of Adam, are single ops.

#include <array>
#include <cstring>
#include <utility>

#include "backend/cpu/chain.h"
#include "backend/cpu/simd.h"
#include "base/gelu.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/vector_ops.cpp"
#include <hwy/foreach_target.h>  // IWYU pragma: keep
#include <hwy/highway.h>

#include "backend/cpu/chain-inl.h"
#include "backend/cpu/vector_math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shoal::detail::cpu::HWY_NAMESPACE {
namespace {

HWY_INLINE V add(P /*unused*/, V a, V b) { return hn::Add(a, b); }
HWY_INLINE V subtract(P /*unused*/, V a, V b) { return hn::Sub(a, b); }
HWY_INLINE V multiply(P /*unused*/, V a, V b) { return hn::Mul(a, b); }
HWY_INLINE V divide(P /*unused*/, V a, V b) { return hn::Div(a, b); }
HWY_INLINE V maximum(P /*unused*/, V a, V b) {
  return hn::IfThenElse(hn::Or(hn::Gt(a, b), hn::IsNaN(a)), a, b);
}
HWY_INLINE V minimum(P /*unused*/, V a, V b) {
  return hn::IfThenElse(hn::Or(hn::Lt(a, b), hn::IsNaN(a)), a, b);
}
HWY_INLINE V negate(P /*unused*/, V x) { return hn::Neg(x); }
HWY_INLINE V root(P /*unused*/, V x) { return hn::Sqrt(x); }
HWY_INLINE V inverse_root(P /*unused*/, V x) { return hn::Div(all(1), hn::Sqrt(x)); }
HWY_INLINE V exponential(P /*unused*/, V x) { return exp(d, x); }
HWY_INLINE V logarithm(P /*unused*/, V x) { return log(d, x); }
HWY_INLINE V hyperbolic_tangent(P /*unused*/, V x) { return tanh(d, x); }
HWY_INLINE V logistic(P /*unused*/, V x) { return sigmoid(d, x); }
HWY_INLINE V relu(P /*unused*/, V x) { return hn::IfThenZeroElse(hn::Le(x, hn::Zero(d)), x); }
HWY_INLINE V relu_grad(P /*unused*/, V y, V g) { return hn::IfThenElseZero(hn::Gt(y, hn::Zero(d)), g); }

HWY_INLINE V silu(P /*unused*/, V x) { return hn::Mul(x, sigmoid(d, x)); }
HWY_INLINE V silu_grad(P /*unused*/, V x, V g) {
  const V gate = sigmoid(d, x);
  return hn::Mul(g, hn::MulAdd(x, hn::NegMulAdd(gate, gate, gate), gate));
}

HWY_INLINE V gelu_gate(V x) {
  return sigmoid(d, hn::Mul(x, hn::MulAdd(hn::Mul(x, x), all(kGeluCubic), all(kGeluLinear))));
}
HWY_INLINE V gelu(P /*unused*/, V x) { return hn::Mul(x, gelu_gate(x)); }
HWY_INLINE V gelu_grad(P /*unused*/, V x, V g) {
  const V gate = gelu_gate(x);
  const V slope = hn::MulAdd(hn::Mul(x, x), all(3 * kGeluCubic), all(kGeluLinear));
  return hn::Mul(g, hn::MulAdd(hn::Mul(x, slope), hn::NegMulAdd(gate, gate, gate), gate));
}

/// exp(factor * x^2), for a factor that is a power of two. The exponential magnifies the rounding of x^2, so
/// that is made up for. The square of the leading 12 bits is exact, which finds the error without an FMA.
HWY_INLINE V exp_of_square(V x, double factor) {
  const V leading = hn::And(x, hn::BitCast(d, hn::Set(hn::RebindToUnsigned<decltype(d)>(), 0xFFFFF000U)));
  const V square = hn::Mul(x, x);
  const V error =
      hn::MulAdd(hn::Sub(x, leading), hn::Add(x, leading), hn::Sub(hn::Mul(leading, leading), square));
  const V rough = exp(d, hn::Mul(square, all(factor)));
  return hn::MulAdd(hn::Mul(error, all(factor)), rough, rough);
}

/// exp(x^2) * erfc(x), by a minimax fit of the relative error on [0, 10.7].
HWY_INLINE V scaled_erfc(V x) {
  const V t = hn::Div(all(1), hn::MulAdd(x, all(0.5), all(1)));
  return hn::Mul(t, polynomial(d, t, 0.282085329F, 0.282394469F, 0.242964476F, 0.203237206F, -0.027924316F,
                               0.279949158F, -0.48884213F, 0.285366744F, -0.0592309721F));
}

/// The magnitude of x up to `limit`, beyond which a tail is zero. NaN stays.
HWY_INLINE V magnitude_up_to(V x, double limit) {
  return hn::IfThenElse(hn::Gt(hn::Abs(x), all(limit)), all(limit), hn::Abs(x));
}

HWY_INLINE V complementary_erf(P /*unused*/, V x) {
  const V size = magnitude_up_to(x, 10.5);
  const V tail = hn::Mul(exp_of_square(size, -1), scaled_erfc(size));
  return hn::IfThenElse(hn::Lt(x, hn::Zero(d)), hn::Sub(all(2), tail), tail);
}

/// The standard normal distribution at a point.
struct Normal {
  V distribution;
  V density;
};

HWY_INLINE Normal normal_at(V x) {
  const V size = magnitude_up_to(x, 14.5);
  const V bell = exp_of_square(size, -0.5);
  const V tail = hn::Mul(hn::Mul(bell, all(0.5)), scaled_erfc(hn::Mul(size, all(kSqrtHalf))));
  return {hn::IfThenElse(hn::Lt(x, hn::Zero(d)), tail, hn::Sub(all(1), tail)),
          hn::Mul(bell, all(kNormalPeak))};
}
HWY_INLINE V exact_gelu(P /*unused*/, V x) { return hn::Mul(x, normal_at(x).distribution); }
HWY_INLINE V exact_gelu_grad(P /*unused*/, V x, V g) {
  const Normal normal = normal_at(x);
  return hn::Mul(g, hn::MulAdd(x, normal.density, normal.distribution));
}

HWY_INLINE V moving_average(P decay, V average, V x) {
  return hn::MulAdd(decay.value, average, hn::Mul(decay.complement, x));
}
HWY_INLINE V moving_square(P decay, V average, V x) { return moving_average(decay, average, hn::Mul(x, x)); }
HWY_INLINE V adam_step(P epsilon, V mean, V square, V weight, V step_size, V square_scale, V decay) {
  const V spread = hn::Add(hn::Sqrt(hn::Mul(square, square_scale)), epsilon.value);
  return hn::MulAdd(decay, weight, hn::Div(hn::Mul(step_size, mean), spread));
}

/// The coefficients are those of Giles, "Approximating the erfinv function", which JAX uses too.
HWY_INLINE V inverse_erf(P /*unused*/, V x) {
  const V w = hn::Neg(log(d, hn::Sub(all(1), hn::Mul(x, x))));
  const V centre =
      polynomial(d, hn::Sub(w, all(2.5)), 1.50140941F, 0.246640727F, -0.00417768164F, -0.00125372503F,
                 0.00021858087F, -4.39150654e-06F, -3.5233877e-06F, 3.43273939e-07F, 2.81022636e-08F);
  const V tail =
      polynomial(d, hn::Sub(hn::Sqrt(w), all(3)), 2.83297682F, 1.00167406F, 0.00943887047F, -0.0076224613F,
                 0.00573950773F, -0.00367342844F, 0.00134934322F, 0.000100950558F, -0.000200214257F);
  return hn::Mul(
      x, hn::IfThenElse(hn::Eq(hn::Abs(x), all(1)), w, hn::IfThenElse(hn::Lt(w, all(5)), centre, tail)));
}

/// On u32, which travels in the same lanes.
HWY_INLINE V shift_right(P /*unused*/, V x, V count) {
  const hn::RebindToUnsigned<decltype(d)> words;
  const auto steps = hn::BitCast(words, count);
  const auto within = hn::And(steps, hn::Set(words, 31U));
  return hn::BitCast(d, hn::IfThenElseZero(hn::Eq(steps, within), hn::Shr(hn::BitCast(words, x), within)));
}

void choose(const std::byte* const* operands, std::byte* result, std::int64_t count) {
  const hn::RebindToUnsigned<FloatTag> words;
  const auto* const flags = reinterpret_cast<const std::uint8_t*>(operands[0]);
  const auto* const a = reinterpret_cast<const float*>(operands[1]);
  const auto* const b = reinterpret_cast<const float*>(operands[2]);
  auto* const out = reinterpret_cast<float*>(result);
  std::int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    const auto wide = hn::PromoteTo(words, hn::LoadU(hn::Rebind<std::uint8_t, FloatTag>(), flags + i));
    const auto is_false = hn::RebindMask(d, hn::Eq(wide, hn::Zero(words)));
    hn::StoreU(hn::IfThenElse(is_false, hn::LoadU(d, b + i), hn::LoadU(d, a + i)), d, out + i);
  }
  for (; i < count; ++i) out[i] = flags[i] != 0 ? a[i] : b[i];
}

}  // namespace

void fill(std::uint32_t* to, std::int64_t count, std::uint32_t value) {
  const auto values = hn::Set(hn::RebindToUnsigned<FloatTag>(), value);
  for_each_vector(count, [=](std::int64_t i, auto lanes) HWY_ATTR { lanes.store(values, to + i); });
}

Instruction choice() { return choose; }

std::optional<VectorOp> own_op(std::string_view op, DType dtype) {
  if (dtype == DType::u32 && op == "right_shift") return vector_op<shift_right, 2>();
  if (dtype != DType::f32) return std::nullopt;
  static constexpr auto kOps = std::to_array<NamedVectorOp>({
      {"add", vector_op<add, 2>},
      {"subtract", vector_op<subtract, 2>},
      {"multiply", vector_op<multiply, 2>},
      {"divide", vector_op<divide, 2>},
      {"maximum", vector_op<maximum, 2>},
      {"minimum", vector_op<minimum, 2>},
      {"negate", vector_op<negate, 1>},
      {"silu", vector_op<silu, 1>},
      {"silu_grad", vector_op<silu_grad, 2>},
      {"sqrt", vector_op<root, 1>},
      {"rsqrt", vector_op<inverse_root, 1>},
      {"exp", vector_op<exponential, 1>},
      {"log", vector_op<logarithm, 1>},
      {"tanh", vector_op<hyperbolic_tangent, 1>},
      {"sigmoid", vector_op<logistic, 1>},
      {"erfc", vector_op<complementary_erf, 1>},
      {"erf_inv", vector_op<inverse_erf, 1>},
      {"relu", vector_op<relu, 1>},
      {"relu_grad", vector_op<relu_grad, 2>},
      {"gelu", vector_op<gelu, 1>},
      {"gelu_grad", vector_op<gelu_grad, 2>},
      {"exact_gelu", vector_op<exact_gelu, 1>},
      {"exact_gelu_grad", vector_op<exact_gelu_grad, 2>},
      {"moving_average", vector_op<moving_average, 2>},
      {"moving_square", vector_op<moving_square, 2>},
      {"adam_step", vector_op<adam_step, 6>},
  });
  return find_among(kOps, op);
}

const char* target_name() {
  if (HWY_TARGET == HWY_AVX3) return "AVX-512";
  return HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_EMU128 ? "baseline" : hwy::TargetName(HWY_TARGET);
}

}  // namespace shoal::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::detail::cpu {

HWY_EXPORT(own_op);
HWY_EXPORT(choice);
HWY_EXPORT(target_name);
HWY_EXPORT(fill);

void fill_words(std::byte* to, std::int64_t count, const std::byte* value) {
  std::uint32_t word = 0;
  std::memcpy(&word, value, sizeof word);
  HWY_DYNAMIC_DISPATCH(fill)(reinterpret_cast<std::uint32_t*>(to), count, word);
}

std::optional<VectorOp> find_vector_op(std::string_view op, DType dtype) {
  const std::optional<VectorOp> own = HWY_DYNAMIC_DISPATCH(own_op)(op, dtype);
  return own || dtype != DType::f32 ? own : find_library_op(op);
}

Instruction vector_choice() { return HWY_DYNAMIC_DISPATCH(choice)(); }

// A better target has a lower bit.
void limit_highway(bool keep_avx2) { hwy::DisableTargets((keep_avx2 ? HWY_AVX2 : HWY_STATIC_TARGET) - 1); }

std::string_view instruction_set() { return HWY_DYNAMIC_DISPATCH(target_name)(); }

}  // namespace shoal::detail::cpu
#endif
