#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "graph/type.h"

namespace shoal::detail {

/// Where an array's elements lie in memory. Strides count elements, and may be zero or negative.
struct Layout {
  DType dtype = DType::f32;
  Shape shape{};
  Shape strides{};
  /// The first element's distance from the start of its buffer. Kernels get pointers with it applied.
  std::int64_t offset = 0;

  /// Row-major with no gaps.
  static Layout dense(const Type& type);

  [[nodiscard]] int rank() const { return static_cast<int>(shape.size()); }
  [[nodiscard]] std::int64_t size() const { return element_count(shape); }
  [[nodiscard]] bool is_dense() const;

  /// The same elements in the same order over the fewest axes, at least one.
  [[nodiscard]] Layout collapsed() const;
  /// The same elements in the same order under another shape, if strides can express that.
  [[nodiscard]] std::optional<Layout> reshaped(const Shape& target) const;
  /// Repeats the elements by NumPy's rule.
  [[nodiscard]] Layout broadcast(const Shape& target) const;

  friend bool operator==(const Layout&, const Layout&) = default;
};

/// The type, followed by the strides unless it is dense.
std::string to_string(const Layout& layout);

}  // namespace shoal::detail
