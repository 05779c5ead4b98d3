// Softmax cross-entropy with integer labels. The engine checks their range; a stray one would give NaN here.

#include <algorithm>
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

/// The loss of a row. With `kGradient`, it also writes the gradient for a cotangent of `weight`, which may
/// replace the logits.
template <bool kGradient>
HWY_INLINE float cross_entropy(const float* logits, std::int64_t classes, std::int32_t label, float weight,
                               float* gradient) {
  if (label < 0 || label >= classes) {
    if (kGradient) std::fill_n(gradient, classes, kNaN);
    return kNaN;
  }
  const float largest = fold_array<Maximum>(logits, classes);
  const float margin = logits[label] - largest;
  const float total = fold<Sum>(classes, [=](std::int64_t i, auto lanes) HWY_ATTR {
    const Floats odds = exp(kFloats, hn::Sub(lanes.load(logits + i), splat(largest)));
    if constexpr (kGradient) lanes.store(odds, gradient + i);
    return odds;
  });
  if constexpr (kGradient) {
    gradient[label] -= total;
    copy_scaled(gradient, gradient, classes, weight / total);
  }
  return hn::GetLane(log(kFloats, splat(total))) - margin;
}

/// Gives the loss, its gradient, or one after the other.
class CrossEntropy final : public Kernel {
 public:
  explicit CrossEntropy(const KernelSpec& spec)
      : view_(AxisView::around_last(spec.inputs[0].shape)),
        gives_loss_(spec.op != "softmax_cross_entropy_grad"),
        gives_gradient_(spec.inputs.size() > 2) {}

  [[nodiscard]] bool can_overwrite(std::size_t input, std::size_t output) const override {
    return input == 0 && gives_gradient_ && output == (gives_loss_ ? 1 : 0);
  }

  void run(const KernelCall& call) const override {
    const std::int64_t classes = view_.extent;
    Ranges::of_tasks(call.context.team, view_.outer, classes)
        .run(call.context.team, [&](Range rows) HWY_ATTR {
          for (std::int64_t row = rows.begin; row < rows.end; ++row) {
            const float* const logits = call.input<float>(0) + row * classes;
            const std::int32_t label = call.input<std::int32_t>(1)[row];
            const float loss =
                gives_gradient_ ? cross_entropy<true>(logits, classes, label, call.input<float>(2)[row],
                                                      call.output<float>(gives_loss_ ? 1 : 0) + row * classes)
                                : cross_entropy<false>(logits, classes, label, 0, nullptr);
            if (gives_loss_) call.output<float>(0)[row] = loss;
          }
        });
  }

 private:
  AxisView view_;
  bool gives_loss_, gives_gradient_;
};

KernelPtr bind_loss(const KernelSpec& spec) { return bind_kernel<CrossEntropy>(spec); }

}  // namespace
}  // namespace shoal::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::detail::cpu {
namespace {

HWY_EXPORT(bind_loss);

const Registration kLoss({"softmax_cross_entropy", SHOAL_BIND_BEST(bind_loss), only_f32});
const Registration kLossGradient({"softmax_cross_entropy_grad", SHOAL_BIND_BEST(bind_loss), only_f32});
const Registration kFusedLoss({"fused_cross_entropy", SHOAL_BIND_BEST(bind_loss), only_f32});

}  // namespace
}  // namespace shoal::detail::cpu
#endif
