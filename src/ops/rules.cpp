#include "ops/rules.h"

#include <algorithm>
#include <utility>

#include "ops/promotion.h"

namespace shoal::detail {

Mask flags_of(const Mask& by_value, const ValueIds& values) {
  Mask flags;
  for (const ValueId value : values) flags.push_back(by_value[value]);
  return flags;
}

Arrays replaced(Arrays all, const Mask& mask, const Arrays& chosen) {
  auto next = chosen.begin();
  for (std::size_t i = 0; i < mask.size(); ++i) {
    if (mask[i]) all[i] = *next++;
  }
  return all;
}

int resolve_axis(std::string_view caller, int axis, int rank) {
  if (rank == 0) fail("{}: axis {} is out of range for a scalar, which has no axes.", caller, axis);
  if (axis < -rank || axis >= rank) {
    fail("{}: axis {} is out of range for {} axes. Use one from {} to {}.", caller, axis, rank, -rank,
         rank - 1);
  }
  return axis < 0 ? axis + rank : axis;
}

Shape resolve_axes(std::string_view caller, const Axes& axes, int rank) {
  Shape resolved;
  for (const int axis : axes.values) resolved.push_back(resolve_axis(caller, axis, rank));
  std::ranges::sort(resolved);
  if (const auto twice = std::ranges::adjacent_find(resolved); twice != resolved.end()) {
    fail("{}: axis {} is listed twice. List each axis once.", caller, *twice);
  }
  return resolved;
}

Axes as_axes(const Shape& axes) { return {std::vector<int>(axes.begin(), axes.end())}; }

Shape shifted(Shape axes) {
  for (std::int64_t& axis : axes) ++axis;
  return axes;
}

Shape broadcast_shapes(std::string_view caller, const Shape& a, const Shape& b) {
  Shape result = a.size() >= b.size() ? a : b;
  const Shape& shorter = a.size() >= b.size() ? b : a;
  auto extent = result.rbegin();
  for (auto other = shorter.rbegin(); other != shorter.rend(); ++other, ++extent) {
    if (*extent == 1) *extent = *other;
    if (*other != 1 && *other != *extent) {
      fail(
          "{}: the shapes {} and {} do not broadcast. Counting from the last axis, extents have to be equal "
          "or 1.",
          caller, to_string(a), to_string(b));
    }
  }
  return result;
}

Array unbroadcast(const Array& x, const Shape& shape) {
  const int added = x.ndim() - static_cast<int>(shape.size());
  std::vector<int> axes;
  for (int axis = 0; axis < x.ndim(); ++axis) {
    if (x.shape()[axis] != (axis < added ? 1 : shape[axis - added])) axes.push_back(axis);
  }
  return reshape(axes.empty() ? x : sum(x, axes), shape);
}

void check_one_dtype(std::string_view caller, const Types& types) {
  if (std::ranges::any_of(types, [&](const Type& type) { return type.dtype != types.front().dtype; })) {
    fail("{}: the operands ({}) differ in dtype. Convert them with astype.", caller, to_string(types));
  }
}

bool takes_none(const Attributes& /*attributes*/, const Types& inputs) { return inputs.empty(); }
bool takes_one(const Attributes& /*attributes*/, const Types& inputs) { return inputs.size() == 1; }

bool takes_one_with_axis(const Attributes& attributes, const Types& inputs) {
  return inputs.size() == 1 && are_axes({attributes.integer("axis")}, inputs[0].rank());
}

bool are_alike(const Types& types, std::size_t count, std::optional<int> rank) {
  return types.size() == count && std::ranges::all_of(types, [&](const Type& type) {
           return type.dtype == types[0].dtype && type.rank() == rank.value_or(type.rank());
         });
}

bool all_match(const Types& a, const Types& b) { return std::ranges::equal(a, b, &Type::matches); }

bool all_within(const Shape& values, std::size_t count, std::int64_t least, std::int64_t most) {
  return values.size() == count &&
         std::ranges::all_of(values, [&](std::int64_t value) { return least <= value && value <= most; });
}

bool are_axes(const Shape& axes, int rank) {
  return all_within(axes, axes.size(), 0, rank - 1) &&
         std::ranges::adjacent_find(axes, std::greater_equal()) == axes.end();
}

Type with_shape(Type type, Shape shape) {
  element_count(shape);  // Refuses negative and overlarge extents.
  type.shape = std::move(shape);
  return type;
}

Type row_type(const Type& type) { return with_shape(type, part(type.shape, 1)); }

Types row_types(const Arrays& arrays) {
  Types types;
  for (const Array& x : arrays) types.push_back(row_type(type_of(x)));
  return types;
}

Type stacked_type(const Type& type, std::int64_t rows) {
  return with_shape(type, joined({rows}, type.shape));
}

Array zeros_of(const Type& type) { return broadcast_to(convert(0, type.dtype, type.weak), type.shape); }

Array or_zeros(const Array& x, const Type& type) { return x.defined() ? x : zeros_of(type); }

Array repeat_in_front(const Array& x, std::int64_t count) {
  return broadcast_to(x, joined({count}, x.shape()));
}

Batched all_mapped(Arrays values) {
  Mask mapped(values.size(), true);
  return {std::move(values), std::move(mapped)};
}

Batched batch_leading_axes(const Batching& call) {
  return all_mapped(apply_op(call.op, call.attributes, call.spread()));
}

Batched batch_into_first_axis(const Batching& call, std::size_t count) {
  Arrays inputs = call.inputs;
  const Shape leading = part(call.spread(0).shape(), 0, 2);
  for (std::size_t i = 0; i < count; ++i) {
    const Array x = call.spread(i);
    inputs[i] = reshape(x, joined({leading[0] * leading[1]}, part(x.shape(), 2)));
  }
  Arrays outputs = apply_op(call.op, call.attributes, inputs);
  for (Array& y : outputs) y = reshape(y, joined(leading, part(y.shape(), 1)));
  return all_mapped(std::move(outputs));
}

Batched batch_with_axis(const Batching& call) {
  return all_mapped(
      apply_op(call.op, call.attributes.with("axis", call.attributes.integer("axis") + 1), call.spread()));
}

}  // namespace shoal::detail
