// Softmax cross-entropy with integer labels. The engine checks their range; a stray one would give NaN here.

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>

#include "backend/cpu/dispatch.h"
#include "backend/cpu/ranges.h"
#include "runtime/axis_view.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/cross_entropy.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/lanes-inl.h"
#include "backend/cpu/vector_math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shoal::detail::cpu::HWY_NAMESPACE {
namespace {

constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

HWY_INLINE void compute_loss(const KernelCall& call, std::int64_t row, std::int64_t classes) {
  const float* const logits = call.input<float>(0) + row * classes;
  const std::int32_t label = call.input<std::int32_t>(1)[row];
  const float largest = fold_array<Maximum>(logits, classes);
  const float total = fold<Sum>(classes, [=](std::int64_t i, auto lanes) HWY_ATTR {
    return exp(kFloats, hn::Sub(lanes.load(logits + i), splat(largest)));
  });
  call.output<float>(0)[row] =
      label >= 0 && label < classes ? std::log(total) - (logits[label] - largest) : kNaN;
}

HWY_INLINE void compute_gradient(const KernelCall& call, std::int64_t row, std::int64_t classes) {
  const float* const logits = call.input<float>(0) + row * classes;
  const std::int32_t label = call.input<std::int32_t>(1)[row];
  const float weight = call.input<float>(2)[row];
  float* const out = call.output<float>(0) + row * classes;
  if (label < 0 || label >= classes) {
    std::fill_n(out, classes, kNaN);
    return;
  }
  const float largest = fold_array<Maximum>(logits, classes);
  const float total = fold<Sum>(classes, [=](std::int64_t i, auto lanes) HWY_ATTR {
    const Floats odds = exp(kFloats, hn::Sub(lanes.load(logits + i), splat(largest)));
    lanes.store(odds, out + i);
    return odds;
  });
  out[label] -= total;
  copy_scaled(out, out, classes, weight / total);
}

template <bool kGradient>
class CrossEntropy final : public Kernel {
 public:
  explicit CrossEntropy(const KernelSpec& spec) : view_(AxisView::around_last(spec.inputs[0].shape)) {}

  [[nodiscard]] bool can_overwrite(std::size_t input, std::size_t /*output*/) const override {
    return input == 0;
  }

  void run(const KernelCall& call) const override {
    Ranges::of_tasks(view_.outer, view_.extent).run(call.context.team, [&](Range rows) HWY_ATTR {
      for (std::int64_t row = rows.begin; row < rows.end; ++row) {
        if constexpr (kGradient) {
          compute_gradient(call, row, view_.extent);
        } else {
          compute_loss(call, row, view_.extent);
        }
      }
    });
  }

 private:
  AxisView view_;
};

KernelPtr bind_loss(const KernelSpec& spec) { return bind_kernel<CrossEntropy<false>>(spec); }
KernelPtr bind_loss_gradient(const KernelSpec& spec) { return bind_kernel<CrossEntropy<true>>(spec); }

}  // namespace
}  // namespace shoal::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::detail::cpu {
namespace {

HWY_EXPORT(bind_loss);
HWY_EXPORT(bind_loss_gradient);

const Registration kLoss({"softmax_cross_entropy", SHOAL_BIND_BEST(bind_loss), only_f32});
const Registration kLossGradient({"softmax_cross_entropy_grad", SHOAL_BIND_BEST(bind_loss_gradient),
                                  only_f32});

}  // namespace
}  // namespace shoal::detail::cpu
#endif
