#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <utility>
#include <vector>

namespace shoal {

/// Extents, outermost first. A scalar's shape is empty.
using Shape = std::vector<std::int64_t>;

/// The product of the extents. Throws if one is negative or the product overflows.
std::int64_t element_count(const Shape& shape);

/// "[8, 5]".
std::string to_string(const Shape& shape);

/// One axis or several, as in `sum(x, 0)` and `sum(x, {0, 2})`. Negative axes count from the end.
struct Axes {
  Axes(int axis) : values{axis} {}
  Axes(std::initializer_list<int> axes) : values(axes) {}
  Axes(std::vector<int> axes) : values(std::move(axes)) {}

  std::vector<int> values;
};

}  // namespace shoal
