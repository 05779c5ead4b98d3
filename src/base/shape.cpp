#include "shoal/shape.h"

#include "base/fail.h"
#include "base/text.h"

namespace shoal {

std::int64_t element_count(const Shape& shape) {
  // Leaves room to count the bytes of any dtype without overflow.
  constexpr std::int64_t kMostElements = std::int64_t{1} << 59;
  std::int64_t count = 1;
  for (const std::int64_t extent : shape) {
    if (extent < 0)
      detail::fail("the shape {} has a negative extent. Extents are 0 or more.", to_string(shape));
    if (__builtin_mul_overflow(count, extent, &count) || count > kMostElements) {
      detail::fail("the shape {} has more elements than can be addressed. Use a smaller one.",
                   to_string(shape));
    }
  }
  return count;
}

std::string to_string(const Shape& shape) {
  return fmt::format("[{}]", detail::join(shape, [](std::int64_t extent) { return std::to_string(extent); }));
}

}  // namespace shoal
