#pragma once

// Two ways to give offsets in one block of memory.

#include <cstddef>
#include <map>
#include <span>

namespace shoal::detail {

/// Hands out offsets as they are asked for, by best fit, and grows only when no gap will do. What was just
/// given back is taken again while it is still in the cache.
class Arena {
 public:
  /// Whether `take` would stay within `capacity`.
  [[nodiscard]] bool has_room(std::size_t bytes, std::size_t capacity) const;
  std::size_t take(std::size_t bytes);
  void give_back(std::size_t offset, std::size_t bytes);

  [[nodiscard]] std::size_t size() const { return end_; }

 private:
  [[nodiscard]] std::size_t gap_at_end() const;

  /// From offset to size.
  std::map<std::size_t, std::size_t> gaps_;
  std::size_t end_ = 0;
};

/// Memory that is in use from one step to another, both included.
struct Allocation {
  std::size_t bytes, first_step, last_step;
  std::size_t offset;
};

/// An `Arena` can strand small blocks where they keep a large one from fitting. If `allocations` waste much
/// of their `size`, this places them again from the largest to the smallest. It gives the size that they then
/// need, and leaves them as they are unless that is less.
std::size_t repack(std::span<Allocation> allocations, std::size_t size);

}  // namespace shoal::detail
