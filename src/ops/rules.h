#pragma once

// Small tools that the rules of many ops share.

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include "base/fail.h"
#include "ops/op.h"
#include "shoal/manipulation.h"
#include "shoal/math.h"

namespace shoal::detail {

template <class T>
std::vector<T> joined(std::vector<T> first, const std::vector<T>& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

/// `count` items from `first` on; all the rest by default.
template <class T>
std::vector<T> part(const std::vector<T>& items, std::size_t first, std::size_t count = SIZE_MAX) {
  const auto begin = items.begin() + static_cast<std::ptrdiff_t>(first);
  return {begin, count == SIZE_MAX ? items.end() : begin + static_cast<std::ptrdiff_t>(count)};
}

/// The items whose flag is set.
template <class T>
std::vector<T> selected(const std::vector<T>& items, const Mask& mask) {
  std::vector<T> chosen;
  for (std::size_t i = 0; i < items.size(); ++i) {
    if (mask[i]) chosen.push_back(items[i]);
  }
  return chosen;
}

/// The flags of `values`, from those of all values of a graph.
Mask flags_of(const Mask& by_value, const ValueIds& values);

/// `all` with the flagged ones replaced by `chosen`, in order.
Arrays replaced(Arrays all, const Mask& mask, const Arrays& chosen);
/// Undoes `selected`, with `Array()` where the flag is not set.
inline Arrays scattered(const Arrays& chosen, const Mask& mask) {
  return replaced(Arrays(mask.size()), mask, chosen);
}

/// `axis` in [0, rank), where a negative one counts from the end.
int resolve_axis(std::string_view caller, int axis, int rank);
/// Resolved, distinct and sorted.
Shape resolve_axes(std::string_view caller, const Axes& axes, int rank);
Axes as_axes(const Shape& axes);
/// The same axes after one was put in front.
Shape shifted(Shape axes);

Shape broadcast_shapes(std::string_view caller, const Shape& a, const Shape& b);
/// Sums over the axes along which `shape` was broadcast.
Array unbroadcast(const Array& x, const Shape& shape);

/// Throws unless all have one dtype.
void check_one_dtype(std::string_view caller, const Types& types);

// For `Op::accepts`.
bool takes_none(const Attributes& attributes, const Types& inputs);
bool takes_one(const Attributes& attributes, const Types& inputs);
/// One input, with the axis that the attribute "axis" names.
bool takes_one_with_axis(const Attributes& attributes, const Types& inputs);
/// There are `count` of them, of one dtype, and of that rank if one is given.
bool are_alike(const Types& types, std::size_t count, std::optional<int> rank = {});
bool all_match(const Types& a, const Types& b);
bool all_within(const Shape& values, std::size_t count, std::int64_t least, std::int64_t most);
/// Sorted and distinct.
bool are_axes(const Shape& axes, int rank);

Type with_shape(Type type, Shape shape);
/// Without the first axis.
Type row_type(const Type& type);
Types row_types(const Arrays& arrays);
/// With a new first axis.
Type stacked_type(const Type& type, std::int64_t rows);

Array zeros_of(const Type& type);
/// `x`, or zeros if it is undefined.
Array or_zeros(const Array& x, const Type& type);
Array repeat_in_front(const Array& x, std::int64_t count);

Batched all_mapped(Arrays values);
/// The batching rule of ops that take any leading axes on all inputs.
Batched batch_leading_axes(const Batching& call);
/// Merges the mapped axis into the first axis of the first `count` inputs, and splits it off the outputs.
Batched batch_into_first_axis(const Batching& call, std::size_t count);
/// The batching rule of ops whose only shape-dependent attribute is "axis".
Batched batch_with_axis(const Batching& call);

}  // namespace shoal::detail
