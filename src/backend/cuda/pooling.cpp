#include "backend/cuda/launch.h"

namespace shoal::detail::cuda {
namespace {

/// The result's size and the `Window`. `input` and `output` are the shapes of the forward op.
Words numbers_of(const KernelSpec& spec, const Shape& input, const Shape& output) {
  Words numbers{spec.outputs[0].size(), input[3]};
  for (std::size_t axis = 0; axis < 2; ++axis) {
    numbers.insert(numbers.end(),
                   {input[1 + axis], output[1 + axis], spec.attributes.integers("window")[axis],
                    spec.attributes.integers("stride")[axis], spec.attributes.integers("padding")[2 * axis]});
  }
  return numbers;
}

KernelPtr bind_pool(const KernelSpec& spec) {
  return one_launch(spec, {"pooling", spec.op == "max_pool" ? "Pool<Maximum>" : "Pool<Sum>"},
                    spec.outputs[0].size(), numbers_of(spec, spec.inputs[0].shape, spec.outputs[0].shape));
}

KernelPtr bind_gradient(const KernelSpec& spec) {
  return one_launch(spec, {"pooling", spec.op == "max_pool_grad" ? "MaxPoolGradient" : "SumPoolGradient"},
                    spec.outputs[0].size(),
                    numbers_of(spec, spec.outputs[0].shape, spec.inputs.back().shape));
}

const Registration kMaxPool({"max_pool", bind_pool, only_f32});
const Registration kSumPool({"sum_pool", bind_pool, only_f32});
const Registration kMaxPoolGradient({"max_pool_grad", bind_gradient, only_f32});
const Registration kSumPoolGradient({"sum_pool_grad", bind_gradient, only_f32});

}  // namespace
}  // namespace shoal::detail::cuda
