// Norms and the loss.

#include "backend/cuda/reduction.h"
#include "base/numeric.h"

namespace shoal::detail::cuda {
namespace {

bool is_centred(const KernelSpec& spec) { return spec.op.starts_with("layer"); }

Launch norm_launch(const KernelSpec& spec, std::string_view kernel, std::size_t pointers) {
  const AxisView view = AxisView::around_last(spec.inputs[0].shape);
  return {{"rows", fmt::format("{}<{}>", kernel, is_centred(spec))},
          pointers,
          view.outer * kLanes,
          {view.outer, view.extent, spec.attributes.number("epsilon")}};
}

class Norm final : public Kernel {
 public:
  explicit Norm(const KernelSpec& spec) : launch_(norm_launch(spec, "Norm", 4)) {}

  /// RMS norm has no bias, and leaves the scale in its place unread.
  void run(const KernelCall& call) const override {
    launch_(queue_of(call.context), {call.inputs[0], call.inputs[1], call.inputs.back(), call.outputs[0]});
  }

 private:
  Launch launch_;
};

/// The scratch memory holds each row's moments, the partial sums for the scale and for the bias, and what
/// summing those takes.
class NormGradient final : public Kernel {
 public:
  explicit NormGradient(const KernelSpec& spec)
      : view_(AxisView::around_last(spec.inputs[0].shape)),
        spans_(ceil_div(view_.outer, kSpan)),
        moments_bytes_(round_up(view_.outer * 2 * sizeof(float), kAlignment)),
        sums_bytes_(round_up(spans_ * view_.extent * sizeof(float), kAlignment)),
        by_input_(norm_launch(spec, "NormInputGradient", 5)),
        by_parameters_({"rows", "NormParameterGradient"}, 5, spans_ * view_.extent,
                       {spans_ * view_.extent, view_.outer, view_.extent, kSpan}),
        sum_(DType::f32, {1, spans_, view_.extent}, "Sum") {}

  void run(const KernelCall& call) const override {
    Queue& queue = queue_of(call.context);
    std::byte* const moments = call.scratch;
    std::byte* const sums = moments + moments_bytes_;
    by_input_(queue, {call.inputs[0], call.inputs[1], call.inputs[2], call.outputs[0], moments});
    by_parameters_(queue, {call.inputs[0], call.inputs[2], moments, sums, sums + sums_bytes_});
    for (std::size_t output = 1; output < call.outputs.size(); ++output)
      sum_(queue, sums + (output - 1) * sums_bytes_, call.outputs[output], sums + 2 * sums_bytes_);
  }

  [[nodiscard]] std::size_t scratch_bytes() const override {
    return moments_bytes_ + 2 * sums_bytes_ + sum_.scratch_bytes();
  }

 private:
  static constexpr std::int64_t kSpan = 64;

  AxisView view_;
  std::int64_t spans_;
  std::size_t moments_bytes_, sums_bytes_;
  Launch by_input_, by_parameters_;
  Reduction sum_;
};

KernelPtr bind_loss(const KernelSpec& spec) {
  const AxisView view = AxisView::around_last(spec.inputs[0].shape);
  const bool is_gradient = spec.op.ends_with("grad");
  return one_launch(spec, {"rows", is_gradient ? "CrossEntropyGradient" : "CrossEntropy"},
                    view.outer * kLanes, {view.outer, view.extent},
                    is_gradient ? std::optional<std::size_t>(0) : std::nullopt);
}

const Registration kLayerNorm({"layer_norm", bind_kernel<Norm>, only_f32});
const Registration kRmsNorm({"rms_norm", bind_kernel<Norm>, only_f32});
const Registration kLayerNormGradient({"layer_norm_grad", bind_kernel<NormGradient>, only_f32});
const Registration kRmsNormGradient({"rms_norm_grad", bind_kernel<NormGradient>, only_f32});
const Registration kLoss({"softmax_cross_entropy", bind_loss, only_f32});
const Registration kLossGradient({"softmax_cross_entropy_grad", bind_loss, only_f32});

}  // namespace
}  // namespace shoal::detail::cuda
