#include <memory>

#include "base/numeric.h"
#include "ops/promotion.h"
#include "ops/rules.h"
#include "runtime/host_kernel.h"
#include "runtime/labels.h"
#include "shoal/linalg.h"

namespace shoal {
namespace detail {
namespace {

/// Copies labels to i32 and refuses those that are no class, so that the loss kernels can trust them.
class CheckLabels final : public Kernel {
 public:
  explicit CheckLabels(const KernelSpec& spec)
      : labels_(spec.inputs[0]), classes_(spec.attributes.integer("classes")) {}

  void run(const KernelCall& call) const override {
    visit_dtype(labels_.dtype, [&]<class T>(T /*tag*/) {
      for (std::int64_t i = 0, count = labels_.size(); i < count; ++i) {
        const auto label = static_cast<std::int64_t>(call.input<T>(0)[i]);
        if (label < 0 || label >= classes_) refuse_label(label, i, classes_);
        call.output<std::int32_t>(0)[i] = static_cast<std::int32_t>(label);
      }
    });
  }

 private:
  Layout labels_;
  std::int64_t classes_;
};

const Op& kCheckLabels = define_op({
    .name = "check_labels",
    .infer = [](const Attributes& /*attributes*/,
                const Types& inputs) { return Types{{DType::i32, inputs.at(0).shape}}; },
    .accepts =
        [](const Attributes& attributes, const Types& inputs) {
          return inputs.size() == 1 && is_integer(inputs[0].dtype) && attributes.integer("classes") > 0;
        },
    .batch = batch_leading_axes,
    .kernel =
        [](const KernelSpec& spec, const Backend& backend) {
          if (backend.has_kernel(spec.op, spec.attributes, {{spec.inputs[0].dtype, spec.inputs[0].shape}}))
            return backend.bind(spec);
          return host_kernel(std::make_unique<CheckLabels>(spec), spec, backend);
        },
});

// The classes, the label and the position of the first bad label that the program has met so far, or 0
// classes. The program then ends without that error, which is for its caller to raise. The input only sets
// the op's place in the order. A back end without a kernel for it has stopped at that label.
const Op& kTakeLabelFault = define_op({
    .name = "take_label_fault",
    .infer = [](const Attributes& /*attributes*/,
                const Types& /*inputs*/) { return Types{{DType::i64, {3}}}; },
    .decompose = [](const Attributes& /*attributes*/,
                    const Arrays& /*inputs*/) { return Arrays{zeros({3}, DType::i64)}; },
});

bool are_labels_for(const Type& labels, const Type& logits) {
  return logits.rank() > 0 && logits.shape.back() > 0 && is_floating(logits.dtype) &&
         labels.matches({DType::i32, part(logits.shape, 0, logits.shape.size() - 1)});
}

// From the logits, the labels and the losses' cotangent.
const Op& kCrossEntropyGrad = define_op({
    .name = "softmax_cross_entropy_grad",
    .infer = [](const Attributes& /*attributes*/, const Types& inputs) { return Types{inputs.at(0)}; },
    .accepts =
        [](const Attributes& /*attributes*/, const Types& inputs) {
          return inputs.size() == 3 && are_labels_for(inputs[1], inputs[0]) &&
                 inputs[2].matches({inputs[0].dtype, inputs[1].shape});
        },
    .batch = batch_leading_axes,
    .decompose =
        [](const Attributes& /*attributes*/, const Arrays& inputs) {
          const Array& logits = inputs[0];
          return Arrays{(softmax(logits) - one_hot(inputs[1], logits.shape(-1), logits.dtype())) *
                        expand_dims(inputs[2], -1)};
        },
});

const Op& kCrossEntropy = define_op({
    .name = "softmax_cross_entropy",
    .infer = [](const Attributes& /*attributes*/,
                const Types& inputs) { return Types{with_shape(inputs.at(0), inputs.at(1).shape)}; },
    .accepts = [](const Attributes& /*attributes*/,
                  const Types& inputs) { return inputs.size() == 2 && are_labels_for(inputs[1], inputs[0]); },
    .vjp = [](const Backward& b) { return Arrays{call(kCrossEntropyGrad, {}, {b.x(0), b.x(1), b.g()}), {}}; },
    .batch = batch_leading_axes,
    .decompose =
        [](const Attributes& /*attributes*/, const Arrays& inputs) {
          return Arrays{
              -squeeze(take_along_axis(log_softmax(inputs[0]), expand_dims(inputs[1], -1), -1), -1)};
        },
});

}  // namespace
}  // namespace detail

using namespace detail;

Array softmax_cross_entropy(const Array& logits, const Array& labels) {
  if (logits.ndim() == 0 || logits.shape(-1) == 0 ||
      part(logits.shape(), 0, logits.ndim() - 1) != labels.shape() || !is_integer(labels.dtype())) {
    fail(
        "softmax_cross_entropy: the logits are {} and the labels are {}. Give logits [..., classes] and "
        "integer labels [...].",
        to_string(type_of(logits)), to_string(type_of(labels)));
  }
  const Array checked = call(kCheckLabels, {{"classes", logits.shape(-1)}}, {labels});
  return call(kCrossEntropy, {}, {promote_to_float({logits}).front(), checked});
}

}  // namespace shoal
