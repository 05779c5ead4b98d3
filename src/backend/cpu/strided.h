#pragma once

#include <algorithm>
#include <cstdint>

#include "runtime/layout.h"

namespace shoal::detail::cpu {

/// How many elements from the first one the element at row-major `index` lies.
inline std::int64_t offset_of(const Layout& layout, std::int64_t index) {
  std::int64_t offset = 0;
  for (int axis = layout.rank() - 1; axis > 0; --axis) {
    offset += index % layout.shape[axis] * layout.strides[axis];
    index /= layout.shape[axis];
  }
  return offset + index * layout.strides[0];
}

/// Calls `visit(done, offset, length)` for each run along the last axis among the `count` elements from
/// `first` on, where `done` of them came before. The layout has at least one axis.
template <class Visit>
void for_each_run(const Layout& layout, std::int64_t first, std::int64_t count, const Visit& visit) {
  const int last = layout.rank() - 1;
  if (last == 0 && count > 0) return void(visit(0, first * layout.strides[0], count));
  const std::int64_t width = layout.shape[last];
  const std::int64_t height = last > 0 ? layout.shape[last - 1] : 1;
  const std::int64_t row_stride = last > 0 ? layout.strides[last - 1] : 0;
  // Divisions are slow, so they are done once for each plane of the last two axes.
  for (std::int64_t done = 0; done < count;) {
    std::int64_t column = (first + done) % width;
    std::int64_t row_start = offset_of(layout, first + done - column);
    for (std::int64_t row = (first + done) / width % height; row < height && done < count; ++row) {
      const std::int64_t length = std::min(width - column, count - done);
      visit(done, row_start + column * layout.strides[last], length);
      done += length;
      column = 0;
      row_start += row_stride;
    }
  }
}

}  // namespace shoal::detail::cpu
