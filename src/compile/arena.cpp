#include "compile/arena.h"

#include <algorithm>
#include <cstdint>
#include <functional>
#include <numeric>
#include <vector>

#include "base/numeric.h"
#include "runtime/kernel.h"

namespace shoal::detail {
namespace {

/// The most that is in use at one step.
std::size_t peak_of(std::span<const Allocation> allocations) {
  std::map<std::size_t, std::int64_t> changes;
  for (const Allocation& allocation : allocations) {
    const auto bytes = static_cast<std::int64_t>(round_up(allocation.bytes, kAlignment));
    changes[allocation.first_step] += bytes;
    changes[allocation.last_step + 1] -= bytes;
  }
  std::int64_t in_use = 0;
  std::int64_t peak = 0;
  for (const auto& [step, change] : changes) peak = std::max(peak, in_use += change);
  return peak;
}

/// The lowest offset at which `next` meets none of `placed`, which are sorted by theirs.
std::size_t first_fit(const std::vector<Allocation>& placed, const Allocation& next) {
  std::size_t offset = 0;
  for (const Allocation& other : placed) {
    if (other.offset >= offset + next.bytes) break;
    if (other.first_step <= next.last_step && next.first_step <= other.last_step)
      offset = std::max(offset, other.offset + round_up(other.bytes, kAlignment));
  }
  return offset;
}

}  // namespace

bool Arena::has_room(std::size_t bytes, std::size_t capacity) const {
  bytes = round_up(bytes, kAlignment);
  return end_ - gap_at_end() + bytes <= capacity ||
         std::ranges::any_of(gaps_, [&](const auto& gap) { return gap.second >= bytes; });
}

std::size_t Arena::take(std::size_t bytes) {
  bytes = round_up(bytes, kAlignment);
  if (bytes == 0) return 0;
  auto best = gaps_.end();
  for (auto gap = gaps_.begin(); gap != gaps_.end(); ++gap) {
    if (gap->second >= bytes && (best == gaps_.end() || gap->second < best->second)) best = gap;
  }
  if (best == gaps_.end()) {
    give_back(end_, bytes - gap_at_end());
    best = std::prev(gaps_.end());
    end_ = best->first + best->second;
  }
  const auto [offset, size] = *best;
  gaps_.erase(best);
  if (size > bytes) gaps_[offset + bytes] = size - bytes;
  return offset;
}

void Arena::give_back(std::size_t offset, std::size_t bytes) {
  bytes = round_up(bytes, kAlignment);
  if (bytes == 0) return;
  if (const auto after = gaps_.find(offset + bytes); after != gaps_.end()) {
    bytes += after->second;
    gaps_.erase(after);
  }
  const auto next = gaps_.lower_bound(offset);
  if (next != gaps_.begin() && std::prev(next)->first + std::prev(next)->second == offset) {
    std::prev(next)->second += bytes;
  } else {
    gaps_[offset] = bytes;
  }
}

std::size_t Arena::gap_at_end() const {
  return !gaps_.empty() && gaps_.rbegin()->first + gaps_.rbegin()->second == end_ ? gaps_.rbegin()->second
                                                                                  : 0;
}

std::size_t repack(std::span<Allocation> allocations, std::size_t size) {
  // The time is quadratic. Longer programs have so many blocks of each size that little is stranded.
  constexpr std::size_t kMostAllocations = 4096;
  if (allocations.size() > kMostAllocations || size - size / 16 <= peak_of(allocations)) return size;
  std::vector<std::size_t> order(allocations.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(),
                           [&](std::size_t index) { return allocations[index].bytes; });
  std::vector<Allocation> packed(allocations.begin(), allocations.end());
  std::vector<Allocation> placed;
  std::size_t end = 0;
  for (const std::size_t index : order) {
    Allocation& next = packed[index];
    next.offset = first_fit(placed, next);
    placed.insert(std::ranges::upper_bound(placed, next.offset, {}, &Allocation::offset), next);
    end = std::max(end, next.offset + round_up(next.bytes, kAlignment));
  }
  if (end < size) std::ranges::copy(packed, allocations.begin());
  return std::min(end, size);
}

}  // namespace shoal::detail
