// Gathers and scatters. Both ops see an array as [batch, rows, inner], with indices [batch, count].

#include <limits>
#include <utility>

#include "ops/promotion.h"
#include "ops/rules.h"

namespace shoal {
namespace detail {
namespace {

Array take_rows(const Array& x, const Array& indices);
Array add_to_rows(const Array& x, const Array& indices, const Array& updates);

Batched batch_take(const Batching& call) {
  if (call.mapped[0]) return batch_into_first_axis(call, 2);
  // All instances read one table, which is not to be repeated.
  const Array indices = swapaxes(call.inputs[1], 0, 1);
  const Shape& shape = indices.shape();
  const Array rows = take_rows(call.inputs[0], reshape(indices, {shape[0], shape[1] * shape[2]}));
  return all_mapped({swapaxes(reshape(rows, joined(shape, {rows.shape(2)})), 0, 1)});
}

bool are_indices_into(const Type& indices, const Type& x) {
  return x.rank() == 3 && indices.rank() == 2 && indices.dtype == DType::i32 &&
         indices.shape[0] == x.shape[0];
}

const Op& kTake = define_op({
    .name = "take",
    .infer =
        [](const Attributes& /*attributes*/, const Types& inputs) {
          return Types{with_shape(inputs.at(0), joined(inputs.at(1).shape, {inputs[0].shape.at(2)}))};
        },
    .accepts =
        [](const Attributes& /*attributes*/, const Types& inputs) {
          return inputs.size() == 2 && are_indices_into(inputs[1], inputs[0]);
        },
    .vjp = [](const Backward& b) { return Arrays{add_to_rows(zeros_like(b.x()), b.x(1), b.g()), {}}; },
    .batch = batch_take,
});

const Op& kScatterAdd = define_op({
    .name = "scatter_add",
    .infer =
        [](const Attributes& /*attributes*/, const Types& inputs) {
          return Types{with_shape(common_type({inputs.at(0), inputs.at(2)}), inputs[0].shape)};
        },
    .accepts =
        [](const Attributes& /*attributes*/, const Types& inputs) {
          return inputs.size() == 3 && are_indices_into(inputs[1], inputs[0]) &&
                 inputs[2].matches({inputs[0].dtype, joined(inputs[1].shape, {inputs[0].shape[2]})});
        },
    .vjp =
        [](const Backward& b) {
          if (!b.wanted[2]) return Arrays{b.g(), {}, {}};
          const Array& indices = b.x(1);
          const std::int64_t rows = b.x().shape(1);
          const Array landed = expand_dims((indices >= -rows) & (indices < rows), -1);
          return Arrays{b.g(), {}, where(landed, take_rows(b.g(), indices), 0)};
        },
    .batch = [](const Batching& call) { return batch_into_first_axis(call, 3); },
});

Array take_rows(const Array& x, const Array& indices) { return call(kTake, {}, {x, indices}); }

Array add_to_rows(const Array& x, const Array& indices, const Array& updates) {
  return call(kScatterAdd, {}, {x, indices, updates});
}

/// Indices too large for i32 stay out of range.
Array as_indices(std::string_view caller, const Array& indices) {
  using Limits = std::numeric_limits<std::int32_t>;
  if (!is_integer(indices.dtype())) {
    fail("{}: the indices are {}, but have to be integers. Convert them with astype.", caller,
         name_of(indices.dtype()));
  }
  const bool fits = promote_types(indices.dtype(), DType::i32) == DType::i32;
  return astype(fits ? indices : clip(astype(indices, DType::i64), Limits::min(), Limits::max()), DType::i32);
}

/// `x` and `indices` as the ops see them, for indices that apply to one whole axis.
struct AlongAxis {
  AlongAxis(std::string_view caller, const Array& x, const Array& wanted, int axis) {
    const int along = resolve_axis(caller, axis, x.ndim());
    const Shape before = part(x.shape(), 0, along);
    const Shape after = part(x.shape(), along + 1);
    if (!std::in_range<std::int32_t>(x.shape(along))) {
      fail("{}: axis {} of {} is too long for 32-bit indices. Reshape the array first.", caller, axis,
           to_string(x.shape()));
    }
    table = reshape(x, {element_count(before), x.shape(along), element_count(after)});
    indices = repeat_in_front(reshape(as_indices(caller, wanted), {wanted.size()}), table.shape(0));
    taken = joined(joined(before, wanted.shape()), after);
  }

  Array table, indices;
  Shape taken;
};

/// The first index of a block along each axis.
Arrays clamped_starts(std::string_view caller, const Shape& extents, const Arrays& starts,
                      const Shape& sizes) {
  bool fits = starts.size() == extents.size() && sizes.size() == extents.size();
  for (std::size_t axis = 0; fits && axis < extents.size(); ++axis) {
    fits = starts[axis].ndim() == 0 && sizes[axis] >= 0 && sizes[axis] <= extents[axis];
  }
  if (!fits) {
    fail(
        "{}: a block of {} at ({}) does not fit {}. Give every axis one scalar start, and a size within its "
        "extent.",
        caller, to_string(sizes), to_string(types_of(starts)), to_string(extents));
  }
  Arrays clamped;
  for (std::size_t axis = 0; axis < extents.size(); ++axis) {
    const Array start = as_indices(caller, starts[axis]);
    clamped.push_back(clip(where(start < 0, start + extents[axis], start), 0, extents[axis] - sizes[axis]));
  }
  return clamped;
}

}  // namespace
}  // namespace detail

using namespace detail;

Array take(const Array& x, const Array& indices, int axis) {
  const AlongAxis along("take", x, indices, axis);
  return reshape(take_rows(along.table, along.indices), along.taken);
}

Array take_along_axis(const Array& x, const Array& indices, int axis) {
  const int along = resolve_axis("take_along_axis", axis, x.ndim());
  Shape expected = x.shape();
  if (indices.ndim() == x.ndim()) expected[along] = indices.shape(along);
  if (indices.shape() != expected) {
    fail(
        "take_along_axis: the indices {} and the array {} differ outside axis {}. Broadcast the indices "
        "first.",
        to_string(indices.shape()), to_string(x.shape()), axis);
  }
  const Array rows = moveaxis(as_indices("take_along_axis", indices), along, -1);
  const std::int64_t batch = element_count(part(rows.shape(), 0, rows.ndim() - 1));
  const Array taken = take_rows(reshape(moveaxis(x, along, -1), {batch, x.shape(along), 1}),
                                reshape(rows, {batch, rows.shape(-1)}));
  return moveaxis(reshape(taken, rows.shape()), -1, along);
}

Array scatter_add(const Array& x, const Array& indices, const Array& updates, int axis) {
  const Arrays operands = promote_to_number({x, updates});
  const AlongAxis along("scatter_add", operands[0], indices, axis);
  if (broadcast_shapes("scatter_add", updates.shape(), along.taken) != along.taken) {
    fail("scatter_add: the updates are {}, but the indices select {}. Give updates that broadcast to that.",
         to_string(updates.shape()), to_string(along.taken));
  }
  const Array rows =
      reshape(broadcast_to(operands[1], along.taken), joined(along.indices.shape(), {along.table.shape(2)}));
  const Array sums = reshape(add_to_rows(along.table, along.indices, rows), x.shape());
  return common_type(types_of({x, updates})).dtype == DType::boolean ? astype(sums, DType::boolean) : sums;
}

Array dynamic_slice(const Array& x, const Arrays& starts, const Shape& sizes) {
  const Arrays firsts = clamped_starts("dynamic_slice", x.shape(), starts, sizes);
  Array block = x;
  for (int axis = 0; axis < x.ndim(); ++axis) {
    if (sizes[axis] != x.shape(axis)) block = take(block, firsts[axis] + arange(sizes[axis]), axis);
  }
  return block;
}

Array dynamic_update_slice(const Array& x, const Array& update, const Arrays& starts) {
  const Arrays firsts = clamped_starts("dynamic_update_slice", x.shape(), starts, update.shape());
  if (update.size() == 0) return x;
  // The update is stretched to the whole shape, and then chosen inside the block.
  Array stretched = update;
  Array inside = true;
  for (int axis = 0; axis < x.ndim(); ++axis) {
    if (update.shape(axis) == x.shape(axis)) continue;
    const Array wanted = arange(x.shape(axis)) - firsts[axis];
    const Array nearest = clip(wanted, 0, update.shape(axis) - 1);
    stretched = take(stretched, nearest, axis);
    inside = inside & reshape(wanted == nearest, joined({x.shape(axis)}, Shape(x.ndim() - axis - 1, 1)));
  }
  return where(inside, stretched, x);
}

}  // namespace shoal
