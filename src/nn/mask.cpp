#include "nn/mask.h"

#include <algorithm>
#include <utility>

#include "base/fail.h"
#include "shoal/manipulation.h"
#include "shoal/math.h"

namespace shoal::nn {

Mask::Mask(std::string_view caller, const Array& mask, Shape covered, DType dtype)
    : mask_(mask), covered_(std::move(covered)), dtype_(dtype) {
  if (!mask.defined()) return;
  const Shape& shape = mask.shape();
  if (shape.size() > covered_.size() || !std::equal(shape.begin(), shape.end(), covered_.begin())) {
    detail::fail("{}: a mask of shape {} does not fit {}. Give it the first extents of that shape.", caller,
                 to_string(shape), to_string(covered_));
  }
}

Array Mask::aligned_with(const Array& x) const {
  Shape shape = mask_.shape();
  shape.resize(x.shape().size(), 1);
  return reshape(mask_, std::move(shape));
}

Array Mask::keep(const Array& x) const {
  if (!mask_.defined()) return x;
  return where(astype(aligned_with(x), DType::boolean), x, zeros({}, x.dtype()));
}

Array Mask::weigh(const Array& x) const {
  Array kept = astype(keep(x), dtype_);
  if (!mask_.defined() || mask_.dtype() == DType::boolean) return kept;
  return kept * astype(aligned_with(x), dtype_);
}

Array Mask::count() const {
  if (!mask_.defined()) return full({}, static_cast<double>(element_count(covered_)), dtype_);
  const Shape trailing(covered_.begin() + mask_.ndim(), covered_.end());
  return sum(astype(mask_, dtype_)) * static_cast<double>(element_count(trailing));
}

}  // namespace shoal::nn
