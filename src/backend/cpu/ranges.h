#pragma once

#include <algorithm>
#include <cstdint>

#include "base/numeric.h"
#include "base/team.h"

namespace shoal::detail::cpu {

/// A pass over this many elements takes a few microseconds, which repays handing it to another thread.
inline constexpr std::int64_t kTaskElements = std::int64_t{32} * 1024;

struct Range {
  std::int64_t begin;
  std::int64_t end;

  [[nodiscard]] std::int64_t size() const { return end - begin; }
};

/// A cut of `total` items into the fewest ranges of at most `limit`, all alike but for a shorter last one.
/// Their size is then rounded up to a multiple of `multiple`.
class Ranges {
 public:
  Ranges(std::int64_t total, std::int64_t limit, std::int64_t multiple = 1) : total_(total) {
    const std::int64_t count = ceil_div(total, std::max<std::int64_t>(limit, 1));
    size_ = count <= 1 ? std::max<std::int64_t>(total, 1) : round_up(ceil_div(total, count), multiple);
    count_ = ceil_div(total, size_);
  }

  /// A cut of `total` items, each of `elements` elements, into tasks.
  static Ranges of_tasks(std::int64_t total, std::int64_t elements) {
    return {total, kTaskElements / std::max<std::int64_t>(elements, 1)};
  }

  [[nodiscard]] std::int64_t count() const { return count_; }
  /// The size of the longest range, and at least 1.
  [[nodiscard]] std::int64_t longest() const { return size_; }
  Range operator[](std::int64_t index) const {
    return {index * size_, std::min((index + 1) * size_, total_)};
  }

  /// Calls task(range) for every range, in any order.
  void run(const Team& team, FunctionRef<void(Range)> task) const {
    team.parallel_for(count_, [&](std::int64_t index) { task((*this)[index]); });
  }

 private:
  std::int64_t total_;
  std::int64_t size_;
  std::int64_t count_;
};

}  // namespace shoal::detail::cpu
