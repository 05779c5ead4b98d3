#pragma once

// Arrays whose elements are made only when they are needed. A Trainer on a mesh asks for each device's part
// alone, so such an array may be larger than any device. Any other use makes the whole array, and keeps it.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>

#include "shoal/detail/flat.h"

namespace shoal {

/// Consecutive elements, counted in row-major order.
struct ElementRun {
  std::int64_t first = 0, count = 0;
};

/// Writes the elements of `runs` to `destination`, one after another. It gives the same values every time,
/// and may be called on any thread.
using ElementReader = std::function<void(std::span<const ElementRun> runs, std::span<std::byte> destination)>;

Array deferred_array(DType dtype, Shape shape, ElementReader reader);
/// `astype(x, dtype)`, which converts only what is read.
Array deferred_astype(const Array& x, DType dtype);

namespace detail {
FlatResult defer(const TreeFunction& function);
}

/// The tree that `function()` returns, bit for bit, with deferred leaves. It is meant for a model's `init`.
/// Constants, random numbers and elementwise ops on them are computed part by part; other ops run whole.
template <class Function>
auto defer(const Function& function) {
  return detail::unflatten_result<detail::ResultOf<Function>>(
      detail::defer(detail::flatten_function(function)));
}

}  // namespace shoal
