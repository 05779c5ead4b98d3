#pragma once

#include <algorithm>
#include <cstdint>

#include "base/numeric.h"
#include "base/team.h"

namespace shoal::detail::cpu {

/// A pass over this many elements takes a few microseconds, which repays handing it to another thread.
inline constexpr std::int64_t kTaskElements = std::int64_t{32} * 1024;
/// With many threads, the time until the last is done counts for more than that cost.
inline constexpr std::int64_t kSmallestTask = kTaskElements / 16;

struct Range {
  std::int64_t begin;
  std::int64_t end;

  [[nodiscard]] std::int64_t size() const { return end - begin; }
};

/// A cut of `total` items into the fewest ranges of at most `limit`, all alike but for a shorter last one.
/// Their size is then rounded up to a multiple of `multiple`.
class Ranges {
 public:
  Ranges(std::int64_t total, std::int64_t limit, std::int64_t multiple = 1)
      : total_(total), size_(std::max<std::int64_t>(total, 1)), count_(total > 0 ? 1 : 0) {
    // A tiny kernel would spend a tenth of its time on the divisions.
    if (total <= std::max<std::int64_t>(limit, 1)) return;
    size_ = round_up(ceil_div(total, ceil_div(total, std::max<std::int64_t>(limit, 1))), multiple);
    count_ = ceil_div(total, size_);
  }

  static Ranges whole(std::int64_t total) { return {total, total}; }

  /// A cut of `total` items, each of `elements` elements, into tasks. They are smaller for a large team that
  /// would otherwise have too few, so the items must not be terms of one sum.
  static Ranges of_tasks(const Team& team, std::int64_t total, std::int64_t elements) {
    if (total * elements <= kSmallestTask) return whole(total);
    const std::int64_t threads = team.width();
    const std::int64_t smallest = std::clamp(2 * kTaskElements / threads, kSmallestTask, kTaskElements);
    const std::int64_t task = std::clamp(total * elements / (2 * threads), smallest, kTaskElements);
    return {total, task / std::max<std::int64_t>(elements, 1)};
  }

  [[nodiscard]] std::int64_t total() const { return total_; }
  [[nodiscard]] std::int64_t count() const { return count_; }
  /// The size of the longest range, and at least 1.
  [[nodiscard]] std::int64_t longest() const { return size_; }
  Range operator[](std::int64_t index) const {
    return {index * size_, std::min((index + 1) * size_, total_)};
  }

  /// Calls task(range) for every range, in any order.
  void run(const Team& team, FunctionRef<void(Range)> task) const {
    if (count_ == 1) return task({0, total_});
    team.parallel_for(count_, [&](std::int64_t index) { task((*this)[index]); });
  }

 private:
  std::int64_t total_;
  std::int64_t size_;
  std::int64_t count_;
};

}  // namespace shoal::detail::cpu
