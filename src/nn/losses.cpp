#include <string_view>

#include "base/fail.h"
#include "nn/mask.h"
#include "shoal/math.h"
#include "shoal/nn.h"

namespace shoal::nn {
namespace {

// Broadcasting [n, 1] against [n] would silently compare every prediction with every target.
void check_same_shape(std::string_view caller, const Array& prediction, const Array& target) {
  if (prediction.shape() != target.shape()) {
    detail::fail("{}: the predictions have shape {}, but the targets {}. Reshape one to match the other.",
                 caller, to_string(prediction.shape()), to_string(target.shape()));
  }
}

}  // namespace

Array Loss::mean() const { return sum / where(count > 0, count, 1.0); }

Loss cross_entropy(const Array& logits, const Array& labels, const Array& mask) {
  if (!is_integer(labels.dtype())) {
    detail::fail(
        "cross_entropy: the labels are {}. Give the integer index of each class, not a distribution.",
        name_of(labels.dtype()));
  }
  if (logits.ndim() == 0 || labels.shape() != Shape(logits.shape().begin(), logits.shape().end() - 1)) {
    detail::fail("cross_entropy: labels {} do not fit logits {}. Give one label for each row of logits.",
                 to_string(labels.shape()), to_string(logits.shape()));
  }
  const Mask weights("cross_entropy", mask, labels.shape(), sum_dtype(logits.dtype()));
  const Array classes = weights.keep(labels);
  return {.sum = sum(weights.weigh(softmax_cross_entropy(logits, classes))),
          .count = weights.count(),
          .metrics = {{"accuracy", sum(weights.weigh(argmax(logits) == classes))}}};
}

Loss squared_error(const Array& prediction, const Array& target, const Array& mask) {
  check_same_shape("squared_error", prediction, target);
  const DType dtype = sum_dtype(promote_types(prediction.dtype(), target.dtype()));
  const Mask weights("squared_error", mask, target.shape(), dtype);
  const Array error = weights.keep(astype(prediction, dtype) - astype(target, dtype));
  return {.sum = sum(weights.weigh(square(error))), .count = weights.count()};
}

Loss binary_cross_entropy(const Array& logits, const Array& targets, const Array& mask) {
  check_same_shape("binary_cross_entropy", logits, targets);
  const DType dtype = sum_dtype(logits.dtype());
  const Mask weights("binary_cross_entropy", mask, targets.shape(), dtype);
  const Array z = astype(logits, dtype);
  const Array p = astype(weights.keep(targets), dtype);
  // Both terms are positive, so a confident right answer loses no digits to cancellation.
  const Array losses = p * softplus(-z) + (1 - p) * softplus(z);
  return {.sum = sum(weights.weigh(losses)),
          .count = weights.count(),
          .metrics = {{"accuracy", sum(weights.weigh((z > 0) == (p > 0.5)))}}};
}

}  // namespace shoal::nn
