#include "runtime/layout.h"

#include <cstddef>

namespace shoal::detail {

Layout Layout::dense(const Type& type) {
  Layout layout{type.dtype, type.shape, Shape(type.shape.size())};
  std::int64_t stride = 1;
  for (int axis = layout.rank() - 1; axis >= 0; --axis) {
    layout.strides[axis] = stride;
    stride *= layout.shape[axis];
  }
  return layout;
}

bool Layout::is_dense() const {
  std::int64_t expected = 1;
  bool dense = true;
  for (int axis = rank() - 1; axis >= 0; --axis) {
    dense = dense && (shape[axis] == 1 || strides[axis] == expected);
    expected *= shape[axis];
  }
  return dense || expected == 0;
}

Layout Layout::collapsed() const {
  if (is_dense()) return {dtype, {size()}, {1}, offset};
  Layout result{.dtype = dtype, .offset = offset};
  for (int axis = 0; axis < rank(); ++axis) {
    if (shape[axis] == 1) continue;
    if (!result.shape.empty() && result.strides.back() == strides[axis] * shape[axis]) {
      result.shape.back() *= shape[axis];
      result.strides.back() = strides[axis];
    } else {
      result.shape.push_back(shape[axis]);
      result.strides.push_back(strides[axis]);
    }
  }
  return result;
}

std::optional<Layout> Layout::reshaped(const Shape& target) const {
  Layout result = dense({dtype, target});
  result.offset = offset;
  if (is_dense()) return result;
  // Every target axis has to be carved out of one evenly strided run.
  Layout runs = collapsed();
  for (int axis = result.rank() - 1; axis >= 0; --axis) {
    if (target[axis] == 1) continue;
    if (runs.shape.back() == 1) {
      runs.shape.pop_back();
      runs.strides.pop_back();
    }
    if (runs.shape.back() % target[axis] != 0) return std::nullopt;
    result.strides[axis] = runs.strides.back();
    runs.shape.back() /= target[axis];
    runs.strides.back() *= target[axis];
  }
  return result;
}

Layout Layout::broadcast(const Shape& target) const {
  Layout result{dtype, target, Shape(target.size(), 0), offset};
  const std::size_t added = target.size() - shape.size();
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == target[added + axis]) result.strides[added + axis] = strides[axis];
  }
  return result;
}

std::string to_string(const Layout& layout) {
  const std::string type = to_string(Type{layout.dtype, layout.shape});
  return layout.is_dense() ? type : type + " by " + to_string(layout.strides);
}

}  // namespace shoal::detail
