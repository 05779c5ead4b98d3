// Cross-entropy, and the check of its labels.

#include <algorithm>

#include "backend/cuda/launch.h"
#include "runtime/axis_view.h"

namespace shoal::detail::cuda {
namespace {

/// The host learns of a bad label when it next waits for the queue, so the check does not split a graph.
class CheckLabels final : public Kernel {
 public:
  explicit CheckLabels(const KernelSpec& spec)
      : launch_({.files = {"packs", "loss"},
                 .type = fmt::format("CheckLabels<{}>", type_name(spec.inputs[0].dtype)),
                 .block_threads = kMostBlockThreads},
                3, kMostBlockThreads, {spec.inputs[0].size(), spec.attributes.integer("classes")}) {}

  void run(const KernelCall& call) const override {
    Queue& queue = queue_of(call.context);
    launch_(queue, {call.inputs[0], call.outputs[0], queue.label_fault()});
  }

 private:
  Launch launch_;
};

class TakeLabelFault final : public Kernel {
 public:
  explicit TakeLabelFault(const KernelSpec& /*spec*/) {}

  void run(const KernelCall& call) const override {
    Queue& queue = queue_of(call.context);
    launch_(queue, {queue.label_fault(), call.outputs[0]});
  }

 private:
  Launch launch_{{.files = {"packs", "loss"}, .type = "TakeLabelFault"}, 2, 1, {}};
};

/// The loss, its gradient, or both.
class CrossEntropy final : public Kernel {
 public:
  explicit CrossEntropy(const KernelSpec& spec)
      : launch_(launch_of(spec)),
        has_losses_(!spec.op.ends_with("grad")),
        has_gradient_(spec.inputs.size() > 2) {}

  void run(const KernelCall& call) const override {
    launch_(queue_of(call.context),
            {call.inputs[0], call.inputs[1], has_gradient_ ? call.inputs[2] : nullptr,
             has_losses_ ? call.outputs.front() : nullptr, has_gradient_ ? call.outputs.back() : nullptr});
  }

  [[nodiscard]] bool can_overwrite(std::size_t input, std::size_t output) const override {
    return has_gradient_ && input == 0 && output == (has_losses_ ? 1 : 0);
  }

 private:
  static Launch launch_of(const KernelSpec& spec) {
    const Layout& logits = spec.inputs[0];
    const AxisView view = AxisView::around_last(logits.shape);
    const std::int64_t classes =
        spec.attributes.find("classes") != nullptr ? spec.attributes.integer("classes") : view.extent;
    // The gradient reads a row again. With the largest groups, few enough long rows are under way at a time
    // to stay in the L2 cache.
    const std::int64_t group = view.extent <= 512    ? kLanes
                               : view.extent <= 8192 ? kBlockThreads
                                                     : kMostBlockThreads;
    return {{.files = {"packs", "loss"},
             .type = fmt::format("CrossEntropy<{}, {}>", type_name(logits.dtype), group),
             .block_threads = std::max(group, kBlockThreads)},
            5,
            view.outer * group,
            {view.outer, view.extent, classes}};
  }

  Launch launch_;
  bool has_losses_, has_gradient_;
};

const Registration kCheckLabels({"check_labels", bind_kernel<CheckLabels>});
const Registration kTakeLabelFault({"take_label_fault", bind_kernel<TakeLabelFault>});
const Registration kLoss({"softmax_cross_entropy", bind_kernel<CrossEntropy>, only_f32});
const Registration kLossGradient({"softmax_cross_entropy_grad", bind_kernel<CrossEntropy>, only_f32});
const Registration kFusedLoss({"fused_cross_entropy", bind_kernel<CrossEntropy>});

}  // namespace
}  // namespace shoal::detail::cuda
