#pragma once

#include <utility>

#include "shoal/detail/flat.h"

namespace shoal {

namespace detail {

struct MixedPrecision {
  FlatResult operator()(const FlatArguments& arguments, const TreeFunction& function) const;
};

struct BatchInvariant {
  FlatResult operator()(const FlatArguments& arguments, const TreeFunction& function) const;
};

}  // namespace detail

/// `function`, with the operands of its f32 matrix products rounded to bf16, in the backward pass too. Sums,
/// results and all other ops stay f32. It is faster where the device has bf16 dot products, and there it
/// also rounds wide convolutions. A GPU rounds attention and all convolutions, and the results of all three,
/// except the gradient of a product's weight.
template <class Function>
auto mixed_precision(Function function) {
  return detail::Transformed(std::move(function), detail::MixedPrecision{});
}

/// `function`, whose f32 products with a matrix give each row the same bits however many rows there are. That
/// holds on CPUs. It is as fast for up to about 16 rows, as in a step of generating text, and slower for
/// more.
template <class Function>
auto batch_invariant(Function function) {
  return detail::Transformed(std::move(function), detail::BatchInvariant{});
}

}  // namespace shoal
