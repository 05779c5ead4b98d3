#include "base/gelu.h"
#include "ops/elementwise.h"

namespace shoal {
namespace detail {
namespace {

const Op& kSigmoid = define_elementwise(
    "sigmoid", {[](const Backward& b) { return b.g() * b.y() * (1 - b.y()); }},
    [](const Attributes& /*attributes*/, const Arrays& x) { return 1 / (1 + exp(-x[0])); });

// It reads the output, so that the input need not be kept.
const Op& kReluGrad = define_elementwise(
    "relu_grad", /*operands=*/2,
    [](const Attributes& /*attributes*/, const Arrays& x) { return where(x[0] > 0, x[1], 0); });

const Op& kRelu =
    define_elementwise("relu", {[](const Backward& b) { return call(kReluGrad, {}, {b.y(), b.g()}); }},
                       [](const Attributes& /*attributes*/, const Arrays& x) { return maximum(x[0], 0); });

const Op& kSiluGrad = define_elementwise("silu_grad", /*operands=*/2,
                                         [](const Attributes& /*attributes*/, const Arrays& inputs) {
                                           const Array gate = sigmoid(inputs[0]);
                                           return inputs[1] * (gate + inputs[0] * gate * (1 - gate));
                                         });

// Its gradient reads only the input, where that of the product would keep the sigmoid too.
const Op& kSilu = define_elementwise(
    "silu", {[](const Backward& b) { return call(kSiluGrad, {}, {b.x(), b.g()}); }},
    [](const Attributes& /*attributes*/, const Arrays& x) { return x[0] * sigmoid(x[0]); });

Array gelu_gate(const Array& x) { return sigmoid(x * (kGeluLinear + kGeluCubic * square(x))); }

const Op& kGeluGrad = define_elementwise(
    "gelu_grad", /*operands=*/2, [](const Attributes& /*attributes*/, const Arrays& inputs) {
      const Array& x = inputs[0];
      const Array gate = gelu_gate(x);
      return inputs[1] * (gate + x * gate * (1 - gate) * (kGeluLinear + 3 * kGeluCubic * square(x)));
    });

const Op& kGelu = define_elementwise(
    "gelu", {[](const Backward& b) { return call(kGeluGrad, {}, {b.x(), b.g()}); }},
    [](const Attributes& /*attributes*/, const Arrays& x) { return x[0] * gelu_gate(x[0]); });

/// Far below 0, 1 + erf would cancel.
Array normal_distribution(const Array& x) { return erfc(x * -kSqrtHalf) * 0.5; }

const Op& kExactGeluGrad = define_elementwise(
    "exact_gelu_grad", /*operands=*/2, [](const Attributes& /*attributes*/, const Arrays& inputs) {
      const Array& x = inputs[0];
      return inputs[1] * (normal_distribution(x) + x * exp(square(x) * -0.5) * kNormalPeak);
    });

const Op& kExactGelu = define_elementwise(
    "exact_gelu", {[](const Backward& b) { return call(kExactGeluGrad, {}, {b.x(), b.g()}); }},
    [](const Attributes& /*attributes*/, const Arrays& x) { return x[0] * normal_distribution(x[0]); });

const Op& kSoftplus = define_elementwise(
    "softplus", {[](const Backward& b) { return b.g() * sigmoid(b.x()); }},
    [](const Attributes& /*attributes*/, const Arrays& x) { return relu(x[0]) + log1p(exp(-abs(x[0]))); });

}  // namespace
}  // namespace detail

using namespace detail;

Array sigmoid(const Array& x) { return call(kSigmoid, {}, promote_to_float({x})); }
Array relu(const Array& x) { return call(kRelu, {}, promote_to_number({x})); }
Array gelu(const Array& x) { return call(kGelu, {}, promote_to_float({x})); }
Array exact_gelu(const Array& x) { return call(kExactGelu, {}, promote_to_float({x})); }
Array silu(const Array& x) { return call(kSilu, {}, promote_to_float({x})); }
Array softplus(const Array& x) { return call(kSoftplus, {}, promote_to_float({x})); }

}  // namespace shoal
