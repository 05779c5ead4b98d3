// The position of the first extreme value along an axis, or of the first NaN.

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "backend/cpu/dispatch.h"
#include "backend/cpu/ranges.h"
#include "base/numeric.h"
#include "runtime/axis_view.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/argmax.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shoal::detail::cpu::HWY_NAMESPACE {
namespace {

template <bool kLargest>
std::int64_t find_in_vectors(const float* x, std::int64_t count) {
  const Floats extreme = splat(fold_array<Extreme<kLargest>>(x, count));
  for (std::int64_t i = 0; i < count; i += kLanes) {
    const Floats values = FirstLanes{std::min(count - i, kLanes)}.load(x + i);
    const auto lane = hn::FindFirstTrue(kFloats, hn::Or(hn::Eq(values, extreme), hn::IsNaN(values)));
    if (lane >= 0) return i + lane;
  }
  return 0;
}

template <bool kLargest, class T>
std::int64_t find_extreme(const T* x, std::int64_t count, std::int64_t stride) {
  if constexpr (std::is_same_v<T, float>) {
    if (stride == 1) return find_in_vectors<kLargest>(x, count);
  }
  std::int64_t best = 0;
  for (std::int64_t i = 0; i < count; ++i) {
    const T value = x[i * stride];
    if (std::isnan(value)) return i;
    if (kLargest ? value > x[best * stride] : value < x[best * stride]) best = i;
  }
  return best;
}

template <class T>
class ArgExtreme final : public Kernel {
 public:
  explicit ArgExtreme(const KernelSpec& spec)
      : view_(AxisView::around(spec.inputs[0].shape, spec.attributes.integer("axis"))),
        find_(spec.op == "argmax" ? find_extreme<true, T> : find_extreme<false, T>) {}

  void run(const KernelCall& call) const override {
    Ranges::of_tasks(call.context.team, view_.outer * view_.inner, view_.extent)
        .run(call.context.team, [&](Range results) {
          for (std::int64_t i = results.begin; i < results.end; ++i) {
            const T* const x =
                call.input<T>(0) + i / view_.inner * view_.extent * view_.inner + i % view_.inner;
            call.output<std::int32_t>(0)[i] = static_cast<std::int32_t>(find_(x, view_.extent, view_.inner));
          }
        });
  }

 private:
  AxisView view_;
  std::int64_t (*find_)(const T* x, std::int64_t count, std::int64_t stride);
};

KernelPtr bind_arg_extreme(const KernelSpec& spec) {
  return visit_dtype(spec.inputs[0].dtype, [&]<class T>(T) { return bind_kernel<ArgExtreme<T>>(spec); });
}

}  // namespace
}  // namespace shoal::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::detail::cpu {
namespace {

HWY_EXPORT(bind_arg_extreme);

const Registration kArgmax({"argmax", SHOAL_BIND_BEST(bind_arg_extreme), not_half});
const Registration kArgmin({"argmin", SHOAL_BIND_BEST(bind_arg_extreme), not_half});

}  // namespace
}  // namespace shoal::detail::cpu
#endif
