#pragma once

#include "backend/cuda/launch.h"
#include "runtime/axis_view.h"

namespace shoal::detail::cuda {

/// Reduces the middle axis of a view in passes, whose number and order of terms depend on the shape alone.
class Reduction {
 public:
  /// `combine` and `map` are types of kernels/reductions.cuh.
  Reduction(DType dtype, AxisView view, std::string_view combine, std::string_view map = "Plain");

  [[nodiscard]] std::size_t scratch_bytes() const { return offsets_.back(); }
  void operator()(Queue& queue, const std::byte* x, std::byte* out, std::byte* scratch) const;

 private:
  std::vector<Launch> passes_;
  /// Where each pass but the last leaves its results, and where those end.
  std::vector<std::size_t> offsets_{0};
};

}  // namespace shoal::detail::cuda
