#include "ops/rules.h"

namespace shoal {
namespace detail {
namespace {

const Op& define_arg_extreme(const std::string& name) {
  return define_op({
      .name = name,
      .infer =
          [name](const Attributes& attributes, const Types& inputs) {
            Shape shape = inputs.at(0).shape;
            const auto axis = shape.begin() + attributes.integer("axis");
            if (*axis == 0) {
              fail("{}: {} is empty along the axis, so there is no such index. Check for empty arrays first.",
                   name, to_string(shape));
            }
            shape.erase(axis);
            return Types{{DType::i32, shape}};
          },
      .accepts = takes_one_with_axis,
      .batch = batch_with_axis,
  });
}

const Op& kArgmax = define_arg_extreme("argmax");
const Op& kArgmin = define_arg_extreme("argmin");

// Sorts the last axis and keeps the first "count" indices.
const Op& kArgsort = define_op({
    .name = "argsort",
    .infer =
        [](const Attributes& attributes, const Types& inputs) {
          Shape shape = inputs.at(0).shape;
          shape.back() = attributes.integer("count");
          return Types{{DType::i32, shape}};
        },
    .accepts =
        [](const Attributes& attributes, const Types& inputs) {
          return inputs.size() == 1 && inputs[0].rank() > 0 &&
                 all_within({attributes.integer("count")}, 1, 0, inputs[0].shape.back());
        },
    .batch = batch_leading_axes,
});

Array arg_extreme(const Op& op, const Array& x, int axis) {
  return call(op, {{"axis", std::int64_t{resolve_axis(op.name, axis, x.ndim())}}}, {x});
}

}  // namespace
}  // namespace detail

using namespace detail;

Array argmax(const Array& x, int axis) { return arg_extreme(kArgmax, x, axis); }
Array argmin(const Array& x, int axis) { return arg_extreme(kArgmin, x, axis); }

Array argsort(const Array& x, int axis) {
  const int along = resolve_axis("argsort", axis, x.ndim());
  return moveaxis(
      call(kArgsort, {{"descending", false}, {"count", x.shape(along)}}, {moveaxis(x, along, -1)}), -1,
      along);
}

Array sort(const Array& x, int axis) {
  return take_along_axis(x, argsort(x, resolve_axis("sort", axis, x.ndim())), axis);
}

TopK top_k(const Array& x, std::int64_t k) {
  const std::int64_t extent = x.shape()[resolve_axis("top_k", -1, x.ndim())];
  if (k < 0 || k > extent)
    fail("top_k: k is {}, but the last axis of {} has {} elements. Use a k from 0 to that.", k,
         to_string(x.shape()), extent);
  const Array indices = call(kArgsort, {{"descending", true}, {"count", k}}, {x});
  return {take_along_axis(x, indices, -1), indices};
}

}  // namespace shoal
