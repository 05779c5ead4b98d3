// Layer and RMS normalisation over the last axis. RMS normalisation is the one without a mean and a bias.
//
// A row stays in the first-level cache, so the gradient computes its statistics again instead of storing
// them.

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "backend/cpu/dispatch.h"
#include "backend/cpu/ranges.h"
#include "backend/cpu/row_sums.h"
#include "runtime/axis_view.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/normalization.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shoal::detail::cpu::HWY_NAMESPACE {
namespace {

/// The map that gives one row zero mean, if `kCentered`, and unit mean square.
template <bool kCentered>
struct Standardizer {
  float mean = 0;
  float inverse_deviation = 1;

  // Two passes, because the mean of squares minus the squared mean cancels when the mean is large.
  static HWY_INLINE Standardizer of(const float* x, std::int64_t width, float epsilon) {
    const auto count = static_cast<float>(width);
    const float mean = kCentered ? fold_array<Sum>(x, width) / count : 0;
    const float squares = fold<Sum>(width, [=](std::int64_t i, auto lanes) HWY_ATTR {
      const Floats deviation = hn::Sub(lanes.load(x + i), splat(mean));
      return hn::Mul(deviation, deviation);
    });
    return {mean, 1 / std::sqrt(squares / count + epsilon)};
  }

  HWY_INLINE Floats operator()(Floats x) const {
    return hn::Mul(kCentered ? hn::Sub(x, splat(mean)) : x, splat(inverse_deviation));
  }
};

template <bool kCentered>
class Normalization final : public Kernel {
 public:
  explicit Normalization(const KernelSpec& spec)
      : view_(AxisView::around_last(spec.inputs[0].shape)),
        epsilon_(static_cast<float>(spec.attributes.number("epsilon"))) {}

  [[nodiscard]] bool can_overwrite(std::size_t input, std::size_t /*output*/) const override {
    return input == 0;
  }

  void run(const KernelCall& call) const override {
    Ranges::of_tasks(call.context.team, view_.outer, view_.extent).run(call.context.team, [&](Range rows) {
      normalize(call, rows);
    });
  }

 private:
  void normalize(const KernelCall& call, Range rows) const {
    const std::int64_t width = view_.extent;
    const auto* const scale = call.input<float>(1);
    const float* const bias = kCentered ? call.input<float>(2) : nullptr;
    for (std::int64_t row = rows.begin; row < rows.end; ++row) {
      const float* const x = call.input<float>(0) + row * width;
      float* const y = call.output<float>(0) + row * width;
      const auto standardize = Standardizer<kCentered>::of(x, width, epsilon_);
      for_each_vector(width, [=](std::int64_t i, auto lanes) HWY_ATTR {
        const Floats standard = standardize(lanes.load(x + i));
        const Floats factor = lanes.load(scale + i);
        lanes.store(
            kCentered ? hn::MulAdd(standard, factor, lanes.load(bias + i)) : hn::Mul(standard, factor),
            y + i);
      });
    }
  }

  AxisView view_;
  float epsilon_;
};

template <bool kCentered>
class NormalizationGradient final : public Kernel {
 public:
  explicit NormalizationGradient(const KernelSpec& spec)
      : view_(AxisView::around_last(spec.inputs[0].shape)),
        epsilon_(static_cast<float>(spec.attributes.number("epsilon"))),
        blocks_(view_.outer, std::max(kFewestRows, kSmallestTask / view_.extent)) {}

  [[nodiscard]] std::size_t scratch_bytes() const override {
    return blocks_.count() * sums_size() * sizeof(float);
  }

  [[nodiscard]] bool can_overwrite(std::size_t input, std::size_t output) const override {
    return input != 1 && output == 0;
  }

  void run(const KernelCall& call) const override {
    const Team& team = call.context.team;
    auto* const sums = reinterpret_cast<float*>(call.scratch);
    Ranges::of_tasks(team, blocks_.count(), blocks_.longest() * view_.extent).run(team, [&](Range blocks) {
      for (std::int64_t block = blocks.begin; block < blocks.end; ++block)
        differentiate(call, blocks_[block], sums + block * sums_size());
    });
    for (std::int64_t parameter = 0; parameter < kParameters; ++parameter) {
      sum_rows(team, sums + parameter * view_.extent, blocks_.count(), sums_size(), view_.extent,
               call.output<float>(1 + parameter));
    }
  }

 private:
  static constexpr std::int64_t kParameters = kCentered ? 2 : 1;
  static constexpr std::int64_t kFewestRows = 16;

  /// Each block of rows has its own sums for the scale's gradient and then the bias's.
  [[nodiscard]] std::int64_t sums_size() const { return kParameters * view_.extent; }

  // With z the standardised row and d = dy * scale: dx = (d - mean(d) - z * mean(d * z)) / deviation.
  void differentiate(const KernelCall& call, Range rows, float* sums) const {
    const std::int64_t width = view_.extent;
    const auto count = static_cast<float>(width);
    const auto* const scale = call.input<float>(1);
    std::fill_n(sums, sums_size(), 0.0F);
    for (std::int64_t row = rows.begin; row < rows.end; ++row) {
      const float* const x = call.input<float>(0) + row * width;
      const float* const dy = call.input<float>(2) + row * width;
      float* const dx = call.output<float>(0) + row * width;
      const auto standardize = Standardizer<kCentered>::of(x, width, epsilon_);
      const auto d = [=](std::int64_t i, auto lanes)
                         HWY_ATTR { return hn::Mul(lanes.load(dy + i), lanes.load(scale + i)); };
      const auto d_times_z = [=](std::int64_t i, auto lanes)
                                 HWY_ATTR { return hn::Mul(d(i, lanes), standardize(lanes.load(x + i))); };
      const float offset = kCentered ? fold<Sum>(width, d) / count : 0;
      const float slope = fold<Sum>(width, d_times_z) / count;
      for_each_vector(width, [=](std::int64_t i, auto lanes) HWY_ATTR {
        const Floats z = standardize(lanes.load(x + i));
        const Floats gradient = lanes.load(dy + i);
        const Floats residual = hn::NegMulAdd(z, splat(slope), hn::Sub(d(i, lanes), splat(offset)));
        lanes.store(hn::MulAdd(gradient, z, lanes.load(sums + i)), sums + i);
        if constexpr (kCentered)
          lanes.store(hn::Add(gradient, lanes.load(sums + width + i)), sums + width + i);
        lanes.store(hn::Mul(residual, splat(standardize.inverse_deviation)), dx + i);
      });
    }
  }

  AxisView view_;
  float epsilon_;
  Ranges blocks_;
};

KernelPtr bind_normalization(const KernelSpec& spec) {
  if (spec.op == "layer_norm") return bind_kernel<Normalization<true>>(spec);
  if (spec.op == "rms_norm") return bind_kernel<Normalization<false>>(spec);
  return spec.op == "layer_norm_grad" ? bind_kernel<NormalizationGradient<true>>(spec)
                                      : bind_kernel<NormalizationGradient<false>>(spec);
}

}  // namespace
}  // namespace shoal::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::detail::cpu {
namespace {

HWY_EXPORT(bind_normalization);

const Registration kLayerNorm({"layer_norm", SHOAL_BIND_BEST(bind_normalization), only_f32});
const Registration kLayerNormGradient({"layer_norm_grad", SHOAL_BIND_BEST(bind_normalization), only_f32});
const Registration kRmsNorm({"rms_norm", SHOAL_BIND_BEST(bind_normalization), only_f32});
const Registration kRmsNormGradient({"rms_norm_grad", SHOAL_BIND_BEST(bind_normalization), only_f32});

}  // namespace
}  // namespace shoal::detail::cpu
#endif
