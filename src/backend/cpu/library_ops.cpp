// The functions of f32 that are seldom hot. They come from SLEEF, whose "finz" variants give the same bits on
// every instruction set with FMA. Those of a C library differ between processors and releases.

#include <array>
#include <utility>

#include "backend/cpu/chain.h"
#include "backend/cpu/simd.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/library_ops.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/chain-inl.h"
#include "backend/cpu/vector_math-inl.h"

// sleef.h declares only what the compiler's own flags allow, and not the targets that Highway adds.
#undef SHOAL_SLEEF
#if HWY_TARGET == HWY_AVX3
#define SHOAL_SLEEF(function) Sleef_finz_##function##f16_u10avx512f
#elif HWY_TARGET == HWY_AVX2
#define SHOAL_SLEEF(function) Sleef_finz_##function##f8_u10avx2
#elif HWY_ARCH_ARM_A64 && HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128
#define SHOAL_SLEEF(function) Sleef_finz_##function##f4_u10advsimd
#else
#define SHOAL_SLEEF(function) Sleef_cinz_##function##f1_u10purec
#define SHOAL_SLEEF_BY_LANES
#endif

HWY_BEFORE_NAMESPACE();
namespace shoal::detail::cpu::HWY_NAMESPACE {

#ifdef SHOAL_SLEEF_BY_LANES
using Native = float;

template <auto kFunction, class... Vectors>
HWY_INLINE V call_library(P /*unused*/, Vectors... operands) {
  std::array<float, kLanes> results{};
  for (std::size_t lane = 0; lane < results.size(); ++lane)
    results[lane] = kFunction(hn::ExtractLane(operands, lane)...);
  return hn::LoadU(d, results.data());
}
#undef SHOAL_SLEEF_BY_LANES
#else
using Native = decltype(V::raw);

template <auto kFunction, class... Vectors>
HWY_INLINE V call_library(P /*unused*/, Vectors... operands) {
  return V{kFunction(operands.raw...)};
}
#endif

extern "C" {
Native SHOAL_SLEEF(sin)(Native);
Native SHOAL_SLEEF(cos)(Native);
Native SHOAL_SLEEF(tan)(Native);
Native SHOAL_SLEEF(expm1)(Native);
Native SHOAL_SLEEF(log1p)(Native);
Native SHOAL_SLEEF(erf)(Native);
Native SHOAL_SLEEF(pow)(Native, Native);
Native SHOAL_SLEEF(atan2)(Native, Native);
}

/// SLEEF's own overflows near the largest floats, where adding 1 changes nothing.
HWY_INLINE V log_of_one_more(P parameter, V x) {
  return hn::IfThenElse(hn::Gt(x, all(1e30)), log(d, x), call_library<SHOAL_SLEEF(log1p)>(parameter, x));
}

/// SLEEF's own multiplies by a reciprocal, which is flushed to zero near the largest floats, and keeps
/// rounding errors that are flushed near the smallest. A power of two moves the point away from both, and
/// keeps its angle.
HWY_INLINE V angle_of(P parameter, V y, V x) {
  const V longer = hn::Max(hn::Abs(y), hn::Abs(x));
  const V scale = hn::IfThenElse(hn::Gt(longer, all(0x1p100)), all(0x1p-32),
                                 hn::IfThenElse(hn::Lt(longer, all(0x1p-32)), all(0x1p64), all(1)));
  return call_library<SHOAL_SLEEF(atan2)>(parameter, hn::Mul(y, scale), hn::Mul(x, scale));
}

std::optional<VectorOp> library_op(std::string_view op) {
  static constexpr auto kOps = std::to_array<NamedVectorOp>({
      {"sin", vector_op<call_library<SHOAL_SLEEF(sin), V>, 1>},
      {"cos", vector_op<call_library<SHOAL_SLEEF(cos), V>, 1>},
      {"tan", vector_op<call_library<SHOAL_SLEEF(tan), V>, 1>},
      {"expm1", vector_op<call_library<SHOAL_SLEEF(expm1), V>, 1>},
      {"log1p", vector_op<log_of_one_more, 1>},
      {"erf", vector_op<call_library<SHOAL_SLEEF(erf), V>, 1>},
      {"pow", vector_op<call_library<SHOAL_SLEEF(pow), V, V>, 2>},
      {"atan2", vector_op<angle_of, 2>},
  });
  return find_among(kOps, op);
}

}  // namespace shoal::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::detail::cpu {

HWY_EXPORT(library_op);

std::optional<VectorOp> find_library_op(std::string_view op) { return HWY_DYNAMIC_DISPATCH(library_op)(op); }

}  // namespace shoal::detail::cpu
#endif
