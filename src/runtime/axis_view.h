#pragma once

#include <cstdint>

#include "shoal/shape.h"

namespace shoal::detail {

/// A dense array seen as [outer, extent, inner].
struct AxisView {
  std::int64_t outer = 1;
  std::int64_t extent = 1;
  std::int64_t inner = 1;

  /// Around the `count` axes that start at `first`.
  static AxisView around(const Shape& shape, std::int64_t first, std::int64_t count = 1) {
    AxisView view;
    for (std::int64_t axis = 0; axis < std::ssize(shape); ++axis) {
      (axis < first ? view.outer : axis < first + count ? view.extent : view.inner) *= shape[axis];
    }
    return view;
  }

  static AxisView around_last(const Shape& shape) { return around(shape, std::ssize(shape) - 1); }
};

}  // namespace shoal::detail
