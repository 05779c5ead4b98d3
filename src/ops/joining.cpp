#include "ops/joining.h"

#include <algorithm>

#include "ops/promotion.h"
#include "ops/rules.h"

namespace shoal {
namespace detail {
namespace {

Types infer_concatenate(const Attributes& attributes, const Types& inputs) {
  const std::int64_t axis = attributes.integer("axis");
  Shape shape = inputs.at(0).shape;
  std::int64_t total = 0;
  for (const Type& type : inputs) {
    if (type.rank() == inputs[0].rank()) shape[axis] = type.shape[axis];
    if (type.shape != shape) {
      fail("concatenate: {} and {} differ outside axis {}. Give the parts equal extents on all other axes.",
           to_string(inputs[0].shape), to_string(type.shape), axis);
    }
    total = element_count({total + shape[axis]});
  }
  shape[axis] = total;
  return {with_shape(common_type(inputs), shape)};
}

const Op& kConcatenate = define_op({
    .name = "concatenate",
    .infer = infer_concatenate,
    .accepts =
        [](const Attributes& attributes, const Types& inputs) {
          return !inputs.empty() && are_alike(inputs, inputs.size()) &&
                 takes_one_with_axis(attributes, {inputs[0]});
        },
    .vjp =
        [](const Backward& b) {
          const auto axis = static_cast<int>(b.attributes.integer("axis"));
          Shape sizes;
          for (const Array& x : b.inputs) sizes.push_back(x.shape(axis));
          return split_sizes(b.g(), sizes, axis);
        },
    .batch = batch_with_axis,
});

Types infer_pad(const Attributes& attributes, const Types& inputs) {
  Shape shape = inputs.at(0).shape;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    shape[axis] +=
        attributes.integers("before")[axis] + attributes.integers("after")[axis] +
        element_count({attributes.integers("gaps")[axis], std::max<std::int64_t>(shape[axis] - 1, 0)});
  }
  return {with_shape(inputs[0], shape)};
}

const Op& kPad = define_op({
    .name = "pad",
    .infer = infer_pad,
    .accepts =
        [](const Attributes& attributes, const Types& inputs) {
          const auto fits = [&](std::string_view name) {
            return all_within(attributes.integers(name), inputs[0].shape.size(), 0, INT64_MAX / 8);
          };
          return inputs.size() == 1 && fits("before") && fits("after") && fits("gaps");
        },
    .vjp =
        [](const Backward& b) {
          Shape stops = b.g().shape();
          for (std::size_t axis = 0; axis < stops.size(); ++axis)
            stops[axis] -= b.attributes.integers("after")[axis];
          return Arrays{
              slice(b.g(), b.attributes.integers("before"), stops, shifted(b.attributes.integers("gaps")))};
        },
    .batch =
        [](const Batching& call) {
          const auto widths = [&](std::string_view name) {
            return joined({0}, call.attributes.integers(name));
          };
          return all_mapped({pad_with_gaps(call.inputs[0], widths("before"), widths("after"), widths("gaps"),
                                           call.attributes.number("value"))});
        },
});

}  // namespace

Array pad_with_gaps(const Array& x, const Shape& before, const Shape& after, const Shape& gaps,
                    double value) {
  const Shape none(x.ndim(), 0);
  if (before == none && after == none && gaps == none) return x;
  if (x.dtype() == DType::boolean) value = value != 0 ? 1 : 0;
  return call(kPad, {{"before", before}, {"after", after}, {"gaps", gaps}, {"value", value}}, {x});
}

}  // namespace detail

using namespace detail;

Array pad(const Array& x, const std::vector<std::pair<std::int64_t, std::int64_t>>& widths, double value) {
  if (widths.size() != x.shape().size()) {
    fail("pad: {} pairs of widths were given for {}. Give one pair per axis.", widths.size(),
         to_string(x.shape()));
  }
  Shape before;
  Shape after;
  for (const auto& [low, high] : widths) {
    if (low < 0 || high < 0)
      fail("pad: the widths ({}, {}) are negative. Use slice to cut elements off.", low, high);
    element_count({std::max(low, high)});  // Refuses widths whose sum would overflow.
    before.push_back(low);
    after.push_back(high);
  }
  return pad_with_gaps(x, before, after, Shape(widths.size(), 0), value);
}

Array concatenate(const Arrays& parts, int axis) {
  if (parts.empty()) fail("concatenate: there are no parts. Give at least one array.");
  const std::int64_t along = resolve_axis("concatenate", axis, parts.front().ndim());
  return parts.size() == 1 ? parts.front() : call(kConcatenate, {{"axis", along}}, promote(parts));
}

Array stack(const Arrays& parts, int axis) {
  if (parts.empty()) fail("stack: there are no parts. Give at least one array.");
  const int along = resolve_axis("stack", axis, parts.front().ndim() + 1);
  Arrays rows;
  for (const Array& x : promote(parts)) {
    if (x.shape() != parts.front().shape()) {
      fail("stack: the shapes {} and {} differ. Give parts of one shape.", to_string(parts.front().shape()),
           to_string(x.shape()));
    }
    rows.push_back(expand_dims(x, along));
  }
  return concatenate(rows, along);
}

}  // namespace shoal
