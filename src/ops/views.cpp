// Ops that lower to strides instead of steps.

#include "ops/views.h"

#include <algorithm>
#include <numeric>

#include "ops/joining.h"
#include "ops/rules.h"

namespace shoal {
namespace detail {
namespace {

Shape permuted(const Shape& values, const Shape& order) {
  Shape result;
  for (const std::int64_t axis : order) result.push_back(values[axis]);
  return result;
}

Layout transposed_layout(const Attributes& attributes, const Layout& input, std::size_t /*output*/) {
  const Shape& order = attributes.integers("order");
  return {input.dtype, permuted(input.shape, order), permuted(input.strides, order), input.offset};
}

Layout sliced_layout(const Attributes& attributes, const Layout& input, std::size_t /*output*/) {
  const Shape& starts = attributes.integers("starts");
  const Shape& steps = attributes.integers("steps");
  Layout layout = input;
  layout.shape = attributes.integers("shape");
  for (int axis = 0; axis < layout.rank(); ++axis) {
    layout.offset += starts[axis] * input.strides[axis];
    if (layout.shape[axis] > 1) layout.strides[axis] *= steps[axis];
  }
  return layout;
}

Arrays slice_vjp(const Backward& b) {
  const Shape& starts = b.attributes.integers("starts");
  Shape after = b.x().shape();
  Shape gaps = b.attributes.integers("steps");
  for (std::size_t axis = 0; axis < after.size(); ++axis) {
    const std::int64_t count = b.g().shape()[axis];
    gaps[axis] = count > 1 ? gaps[axis] - 1 : 0;
    after[axis] -= starts[axis] + count + gaps[axis] * (count - 1);
  }
  return {pad_with_gaps(b.g(), starts, after, gaps, 0)};
}

Types take_shape(const Attributes& attributes, const Types& inputs) {
  return {with_shape(inputs.at(0), attributes.integers("shape"))};
}

Types keep_type(const Attributes& /*attributes*/, const Types& inputs) { return inputs; }

bool takes_slice(const Attributes& attributes, const Types& inputs) {
  const Shape& starts = attributes.integers("starts");
  const Shape& steps = attributes.integers("steps");
  const Shape& shape = attributes.integers("shape");
  bool fits = are_alike(inputs, 1, static_cast<int>(shape.size())) &&
              all_within(starts, shape.size(), 0, INT64_MAX) && all_within(steps, shape.size(), 1, INT64_MAX);
  for (std::size_t axis = 0; fits && axis < shape.size(); ++axis) {
    const std::int64_t rest = inputs[0].shape[axis] - starts[axis];
    fits = rest >= 0 && shape[axis] <= (rest == 0 ? 0 : (rest - 1) / steps[axis] + 1);
  }
  return fits;
}

bool add_up_to(const Shape& sizes, std::int64_t extent) {
  for (const std::int64_t size : sizes) {
    if (size < 0 || size > extent) return false;
    extent -= size;
  }
  return extent == 0;
}

Shape shape_with_axis(const Batching& call) {
  return joined({call.axis.size}, call.attributes.integers("shape"));
}

const Op& kReshape = define_op({
    .name = "reshape",
    .infer = take_shape,
    .accepts =
        [](const Attributes& attributes, const Types& inputs) {
          return inputs.size() == 1 && element_count(attributes.integers("shape")) == inputs[0].size();
        },
    .vjp = [](const Backward& b) { return Arrays{reshape(b.g(), b.x().shape())}; },
    .batch =
        [](const Batching& call) { return all_mapped({reshape(call.inputs[0], shape_with_axis(call))}); },
    .view = [](const Attributes& attributes, const Layout& input,
               std::size_t /*output*/) { return input.reshaped(attributes.integers("shape")); },
});

const Op& kBroadcast = define_op({
    .name = "broadcast",
    .infer = take_shape,
    .accepts =
        [](const Attributes& attributes, const Types& inputs) {
          const Shape& shape = attributes.integers("shape");
          return inputs.size() == 1 && broadcast_shapes("broadcast", inputs[0].shape, shape) == shape;
        },
    .vjp = [](const Backward& b) { return Arrays{unbroadcast(b.g(), b.x().shape())}; },
    .batch =
        [](const Batching& call) {
          const Shape target = shape_with_axis(call);
          Shape aligned = call.inputs[0].shape();
          aligned.insert(aligned.begin() + 1, target.size() - aligned.size(), 1);
          return all_mapped({broadcast_to(reshape(call.inputs[0], aligned), target)});
        },
    .view = [](const Attributes& attributes, const Layout& input,
               std::size_t /*output*/) { return input.broadcast(attributes.integers("shape")); },
});

const Op& kTranspose = define_op({
    .name = "transpose",
    .infer =
        [](const Attributes& attributes, const Types& inputs) {
          return Types{with_shape(inputs.at(0), permuted(inputs[0].shape, attributes.integers("order")))};
        },
    .accepts =
        [](const Attributes& attributes, const Types& inputs) {
          Shape order = attributes.integers("order");
          std::ranges::sort(order);
          return are_alike(inputs, 1, static_cast<int>(order.size())) && are_axes(order, inputs[0].rank());
        },
    .vjp =
        [](const Backward& b) {
          const Shape& order = b.attributes.integers("order");
          std::vector<int> inverse(order.size());
          for (int axis = 0; axis < b.g().ndim(); ++axis) inverse[order[axis]] = axis;
          return Arrays{transpose(b.g(), inverse)};
        },
    .batch =
        [](const Batching& call) {
          return all_mapped({transpose(
              call.inputs[0], as_axes(joined({0}, shifted(call.attributes.integers("order")))).values)});
        },
    .view = transposed_layout,
});

const Op& kFlip = define_op({
    .name = "flip",
    .infer = keep_type,
    .accepts =
        [](const Attributes& attributes, const Types& inputs) {
          return inputs.size() == 1 && are_axes(attributes.integers("axes"), inputs[0].rank());
        },
    .vjp = [](const Backward& b) { return Arrays{flip(b.g(), as_axes(b.attributes.integers("axes")))}; },
    .batch =
        [](const Batching& call) {
          return all_mapped({flip(call.inputs[0], as_axes(shifted(call.attributes.integers("axes"))))});
        },
    .view =
        [](const Attributes& attributes, Layout layout, std::size_t /*output*/) {
          for (const std::int64_t axis : attributes.integers("axes")) {
            layout.offset += (layout.shape[axis] - 1) * layout.strides[axis];
            layout.strides[axis] = -layout.strides[axis];
          }
          return layout;
        },
});

const Op& kSlice = define_op({
    .name = "slice",
    .infer = take_shape,
    .accepts = takes_slice,
    .vjp = slice_vjp,
    .batch =
        [](const Batching& call) {
          const Attributes attributes{{"starts", joined({0}, call.attributes.integers("starts"))},
                                      {"steps", joined({1}, call.attributes.integers("steps"))},
                                      {"shape", shape_with_axis(call)}};
          return all_mapped(apply_op(call.op, attributes, call.inputs));
        },
    .view = sliced_layout,
});

// One op rather than several slices, so that its gradient is one concatenation.
const Op& kSplit = define_op({
    .name = "split",
    .infer =
        [](const Attributes& attributes, const Types& inputs) {
          Types parts;
          for (const std::int64_t size : attributes.integers("sizes")) {
            parts.emplace_back(inputs.at(0)).shape[attributes.integer("axis")] = size;
          }
          return parts;
        },
    .accepts =
        [](const Attributes& attributes, const Types& inputs) {
          return takes_one_with_axis(attributes, inputs) &&
                 add_up_to(attributes.integers("sizes"), inputs[0].shape[attributes.integer("axis")]);
        },
    .vjp =
        [](const Backward& b) {
          return Arrays{concatenate(b.cotangents, static_cast<int>(b.attributes.integer("axis")))};
        },
    .batch = batch_with_axis,
    .view =
        [](const Attributes& attributes, Layout layout, std::size_t output) {
          const Shape& sizes = attributes.integers("sizes");
          const std::int64_t axis = attributes.integer("axis");
          for (std::size_t before = 0; before < output; ++before)
            layout.offset += sizes[before] * layout.strides[axis];
          layout.shape[axis] = sizes[output];
          return layout;
        },
});

const Op& kBarrier = define_op({
    .name = "barrier",
    .infer = keep_type,
    .accepts = takes_one,
    .vjp = [](const Backward& b) { return b.cotangents; },
    .batch = batch_leading_axes,
    .view = [](const Attributes& /*attributes*/, const Layout& input,
               std::size_t /*output*/) { return input; },
});

std::vector<int> natural_order(int rank) {
  std::vector<int> order(rank);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

}  // namespace

Array barrier(const Array& x) { return held_as<Literal>(x) != nullptr ? x : call(kBarrier, {}, {x}); }

}  // namespace detail

using namespace detail;

Array reshape(const Array& x, Shape shape) {
  const Shape asked = shape;
  if (const auto open = std::ranges::find(shape, -1);
      open != shape.end() && std::ranges::count(shape, -1) == 1) {
    *open = 1;
    const std::int64_t known = element_count(shape);
    *open = known == 0 ? -1 : x.size() / known;
  }
  if (std::ranges::count(shape, -1) > 0 || element_count(shape) != x.size()) {
    fail(
        "reshape: {} has {} elements, which do not fill the shape {}. Keep their number, with at most one "
        "extent of -1.",
        to_string(type_of(x)), x.size(), to_string(asked));
  }
  return shape == x.shape() ? x : call(kReshape, {{"shape", std::move(shape)}}, {x});
}

Array expand_dims(const Array& x, int axis) {
  Shape shape = x.shape();
  shape.insert(shape.begin() + resolve_axis("expand_dims", axis, x.ndim() + 1), 1);
  return reshape(x, std::move(shape));
}

Array squeeze(const Array& x, int axis) {
  Shape shape = x.shape();
  const auto dropped = shape.begin() + resolve_axis("squeeze", axis, x.ndim());
  if (*dropped != 1)
    fail("squeeze: axis {} of {} has extent {}. Choose an axis of extent 1.", axis, to_string(shape),
         *dropped);
  shape.erase(dropped);
  return reshape(x, std::move(shape));
}

Array broadcast_to(const Array& x, const Shape& shape) {
  if (shape == x.shape()) return x;
  if (broadcast_shapes("broadcast_to", x.shape(), shape) != shape) {
    fail("broadcast_to: {} cannot shrink to {}. Reduce or slice it instead.", to_string(x.shape()),
         to_string(shape));
  }
  return call(kBroadcast, {{"shape", shape}}, {x});
}

Array transpose(const Array& x) {
  std::vector<int> order = natural_order(x.ndim());
  std::ranges::reverse(order);
  return transpose(x, order);
}

Array transpose(const Array& x, const std::vector<int>& order) {
  if (resolve_axes("transpose", order, x.ndim()).size() != x.shape().size()) {
    fail("transpose: the order lists {} axes, but {} has {}. List each axis once.", order.size(),
         to_string(x.shape()), x.ndim());
  }
  Shape resolved;
  for (const int axis : order) resolved.push_back(resolve_axis("transpose", axis, x.ndim()));
  return std::ranges::is_sorted(resolved) ? x : call(kTranspose, {{"order", std::move(resolved)}}, {x});
}

Array swapaxes(const Array& x, int first, int second) {
  std::vector<int> order = natural_order(x.ndim());
  std::swap(order[resolve_axis("swapaxes", first, x.ndim())],
            order[resolve_axis("swapaxes", second, x.ndim())]);
  return transpose(x, order);
}

Array moveaxis(const Array& x, int source, int destination) {
  const int moved = resolve_axis("moveaxis", source, x.ndim());
  std::vector<int> order = natural_order(x.ndim());
  order.erase(order.begin() + moved);
  order.insert(order.begin() + resolve_axis("moveaxis", destination, x.ndim()), moved);
  return transpose(x, order);
}

Array flip(const Array& x, const Axes& axes) {
  return call(kFlip, {{"axes", resolve_axes("flip", axes, x.ndim())}}, {x});
}

Array slice(const Array& x, const Shape& starts, const Shape& stops, const Shape& steps) {
  Shape shape = x.shape();
  const Shape strides = steps.empty() ? Shape(shape.size(), 1) : steps;
  bool fits = starts.size() == shape.size() && stops.size() == shape.size() && strides.size() == shape.size();
  for (std::size_t axis = 0; fits && axis < shape.size(); ++axis) {
    fits =
        0 <= starts[axis] && starts[axis] <= stops[axis] && stops[axis] <= shape[axis] && strides[axis] > 0;
    if (fits)
      shape[axis] = starts[axis] == stops[axis] ? 0 : (stops[axis] - starts[axis] - 1) / strides[axis] + 1;
  }
  if (!fits) {
    fail(
        "slice: {} to {} in steps of {} does not fit {}. Give every axis 0 <= start <= stop <= extent and a "
        "positive step.",
        to_string(starts), to_string(stops), to_string(strides), to_string(x.shape()));
  }
  return shape == x.shape()
             ? x
             : call(kSlice, {{"starts", starts}, {"steps", strides}, {"shape", std::move(shape)}}, {x});
}

Array slice_in_dim(const Array& x, std::int64_t start, std::int64_t stop, int axis, std::int64_t step) {
  const int along = resolve_axis("slice_in_dim", axis, x.ndim());
  Shape starts(x.ndim(), 0);
  Shape stops = x.shape();
  Shape steps(x.ndim(), 1);
  starts[along] = start < 0 ? start + stops[along] : start;
  stops[along] = stop < 0 ? stop + stops[along] : stop;
  steps[along] = step;
  return slice(x, starts, stops, steps);
}

Arrays split(const Array& x, std::int64_t count, int axis) {
  const std::int64_t extent = x.shape()[resolve_axis("split", axis, x.ndim())];
  if (count <= 0 || extent % count != 0) {
    fail("split: axis {} of {} does not divide into {} equal parts. Use split_sizes for unequal ones.", axis,
         to_string(x.shape()), count);
  }
  return split_sizes(x, Shape(count, extent / count), axis);
}

Arrays split_sizes(const Array& x, const Shape& sizes, int axis) {
  const std::int64_t along = resolve_axis("split_sizes", axis, x.ndim());
  const std::int64_t extent = x.shape()[along];
  if (!add_up_to(sizes, extent)) {
    fail("split_sizes: {} does not add up to axis {} of {}. Give sizes of 0 or more that do.",
         to_string(sizes), axis, to_string(x.shape()));
  }
  return apply_op(kSplit, {{"axis", along}, {"sizes", sizes}}, {x});
}

}  // namespace shoal
