#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "shoal/dtype.h"
#include "shoal/shape.h"

namespace shoal::detail {

/// An extent that is known only when a graph is run.
inline constexpr std::int64_t kUnknownExtent = -1;

/// The type of a value in a graph. Only numeric types with known extents can be compiled.
struct Type {
  enum class Kind : std::uint8_t { numeric, bytes, resource };

  DType dtype = DType::f32;
  Shape shape{};
  /// Came from a plain C++ number, and so yields to other dtypes in promotion.
  bool weak = false;
  Kind kind = Kind::numeric;

  [[nodiscard]] int rank() const { return static_cast<int>(shape.size()); }
  [[nodiscard]] std::int64_t size() const { return element_count(shape); }
  [[nodiscard]] std::size_t bytes() const { return static_cast<std::size_t>(size()) * size_of(dtype); }
  /// Equal but for weakness.
  [[nodiscard]] bool matches(const Type& other) const {
    return dtype == other.dtype && shape == other.shape && kind == other.kind;
  }

  friend bool operator==(const Type&, const Type&) = default;
};

using Types = std::vector<Type>;

/// "f32[8,5]"; a weak type ends in "~".
std::string to_string(const Type& type);
std::string to_string(const Types& types);
using shoal::to_string;

}  // namespace shoal::detail
