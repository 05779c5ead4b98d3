#pragma once

#include <cstdint>
#include <vector>

#include "backend/cpu/ranges.h"

namespace shoal::detail::cpu {

/// A walk along one axis of an image: step i reads positions i * stride + first to i * stride + last, and
/// whatever lies outside [0, extent) counts as zero.
struct Walk {
  std::int64_t extent;
  std::int64_t steps;
  std::int64_t stride;
  std::int64_t first;
  std::int64_t last;

  /// The positions that `count` steps touch, from the first to the last.
  [[nodiscard]] std::int64_t span(std::int64_t count) const {
    return count == 0 ? 0 : (count - 1) * stride + last - first + 1;
  }
};

/// Cuts a walk over a batch of images into patches of a few hundred steps: several small images, or a band
/// of a large one. A patch is copied with its zeros into memory that stays in the cache. Every window then
/// has the same offsets, so a GEMM can read the windows without a bounds check or a matrix of copies.
class Patches {
 public:
  struct Patch {
    Range images;
    /// Steps of the vertical walk. A patch of several images has them all.
    Range band;
  };

  Patches(std::int64_t images, const Walk& y, const Walk& x, std::int64_t channels);

  [[nodiscard]] std::int64_t count() const { return images_.count() * bands_.count(); }
  Patch operator[](std::int64_t index) const {
    return {images_[index / bands_.count()], bands_[index % bands_.count()]};
  }

  /// The steps of the largest patch.
  [[nodiscard]] std::int64_t most_steps() const { return images_.longest() * bands_.longest() * x_.steps; }
  /// One of `count` parts of a patch, which is a patch too. It may be empty.
  [[nodiscard]] static Patch part_of(Patch patch, std::int64_t index, std::int64_t count);

  /// Where tasks find their patches of `source`. Each copies its own to the thread's scratch memory, unless
  /// the team takes passes: then all are copied at once, for all tasks.
  class Staging {
   public:
    Staging(const Patches& patches, const float* source, const Team& team);

    /// For `part` of the patch with that index.
    [[nodiscard]] const float* of(std::int64_t index, const Patch& part) const;

   private:
    const Patches& patches_;
    const float* source_;
    /// Null unless all are staged.
    float* all_ = nullptr;
  };

  /// Calls visit(image, y, x) in order for the steps of the largest patch, but for no more than `rows` by
  /// `columns` steps an image. The steps of any other patch are the first of these.
  void for_each_step(std::int64_t rows, std::int64_t columns,
                     FunctionRef<void(std::int64_t, std::int64_t, std::int64_t)> visit) const;

  /// Where a step's window starts in a staged patch.
  [[nodiscard]] std::int64_t window_offset(std::int64_t image, std::int64_t y, std::int64_t x) const {
    return (image * height_ + y * y_.stride) * row_size_ + x * x_.stride * channels_;
  }
  /// From the start of a window to the pixel at these shifts, each between its walk's `first` and `last`.
  [[nodiscard]] std::int64_t tap_offset(std::int64_t y_shift, std::int64_t x_shift) const {
    return (y_shift - y_.first) * row_size_ + (x_shift - x_.first) * channels_;
  }

 private:
  [[nodiscard]] std::int64_t staged_size() const { return images_.longest() * height_ * row_size_; }
  /// Copies some rows of a patch with their zeros. They are counted through its images, with `height_` for
  /// each.
  void stage(const float* source, const Patch& patch, Range rows, float* staged) const;

  Walk y_;
  Walk x_;
  std::int64_t channels_;
  Ranges bands_;
  Ranges images_;
  std::int64_t height_;
  std::int64_t row_size_;
};

}  // namespace shoal::detail::cpu
