// The mark by which a model asks for an activation to be split.

#include "ops/rules.h"
#include "shoal/mesh.h"

namespace shoal {
namespace detail {
namespace {

const Op& kSplitHere = define_op({
    .name = "split_across_tensor_axis",
    .infer = [](const Attributes& /*attributes*/, const Types& inputs) { return inputs; },
    .accepts = takes_one_with_axis,
    .vjp = [](const Backward& b) { return b.cotangents; },
    .batch = batch_with_axis,
    .view = [](const Attributes& /*attributes*/, const Layout& input,
               std::size_t /*output*/) { return input; },
});

}  // namespace
}  // namespace detail

Array split_across_tensor_axis(const Array& x, int axis) {
  const std::int64_t along = detail::resolve_axis("split_across_tensor_axis", axis, x.ndim());
  return detail::call(detail::kSplitHere, {{"axis", along}}, {x});
}

}  // namespace shoal
