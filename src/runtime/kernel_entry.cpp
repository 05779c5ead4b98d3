#include "runtime/kernel_entry.h"

#include "base/numeric.h"

namespace shoal::detail {

bool only_f32(const Attributes& /*attributes*/, const Types& inputs) {
  return inputs.front().dtype == DType::f32;
}

bool not_half(const Attributes& /*attributes*/, const Types& inputs) {
  return !is_half(inputs.front().dtype);
}

bool over_adjacent_axes(const Attributes& attributes, const Types& inputs) {
  const Shape& axes = attributes.integers("axes");
  return not_half(attributes, inputs) && (axes.empty() || axes.back() - axes.front() + 1 == std::ssize(axes));
}

}  // namespace shoal::detail
