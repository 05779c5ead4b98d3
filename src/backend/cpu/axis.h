#pragma once

#include <cstdint>

namespace shoal::detail::cpu {

/// Where the elements along one axis of a matrix lie: evenly spaced, or at listed offsets.
class Axis {
 public:
  Axis(std::int64_t stride) : stride_(stride) {}
  explicit Axis(const std::int64_t* offsets) : offsets_(offsets) {}

  std::int64_t operator[](std::int64_t index) const {
    return offsets_ != nullptr ? offsets_[index] : index * stride_;
  }

  [[nodiscard]] std::int64_t stride() const { return stride_; }
  /// Null if the elements are evenly spaced.
  [[nodiscard]] const std::int64_t* offsets() const { return offsets_; }

  /// Whether the `count` elements from `first` on are adjacent in memory.
  [[nodiscard]] bool is_run(std::int64_t first, std::int64_t count) const {
    if (offsets_ == nullptr) return stride_ == 1;
    for (std::int64_t i = 1; i < count; ++i) {
      if (offsets_[first + i] != offsets_[first] + i) return false;
    }
    return true;
  }

 private:
  std::int64_t stride_ = 0;
  const std::int64_t* offsets_ = nullptr;
};

}  // namespace shoal::detail::cpu
