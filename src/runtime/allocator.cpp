#include "runtime/allocator.h"

#include <algorithm>
#include <bit>
#include <cstdint>

#include "base/numeric.h"
#include "base/text.h"

namespace shoal::detail {
namespace {

constexpr std::size_t kLargeBlock = std::size_t{2} << 20;
constexpr std::size_t kAlwaysCached = std::size_t{32} << 20;
constexpr std::string_view kRemedy = "Use a smaller batch or model, more shards, remat or a mesh.";

/// Eight classes for each power of two.
std::size_t size_class(std::size_t bytes) {
  return round_up(std::max(bytes, kAlignment), std::max(std::bit_floor(bytes) / 8, kAlignment));
}

}  // namespace

CachingAllocator::Block CachingAllocator::from_system(std::size_t size) {
  count_system_allocation();
  return {source_.take(size), {&source_, size}};
}

Buffer CachingAllocator::allocate(std::size_t bytes) {
  const std::size_t size = size_class(bytes);
  return {take(size, bytes).release(), [this, size, bytes](std::byte* data) {
            Block block(data, {&source_, size});
            const std::lock_guard lock(mutex_);
            cached_[size].push_back(std::move(block));
            cached_bytes_ += size;
            live_bytes_ -= size;
            asked_.in_use -= static_cast<std::int64_t>(bytes);
          }};
}

DeviceMemory CachingAllocator::memory() const {
  const std::lock_guard lock(mutex_);
  return asked_;
}

void CachingAllocator::limit(std::size_t bytes) {
  const std::lock_guard lock(mutex_);
  asked_ = {asked_.in_use, asked_.in_use, static_cast<std::int64_t>(bytes)};
  drop_cache();
}

CachingAllocator::Block CachingAllocator::take(std::size_t size, std::size_t asked) {
  const std::lock_guard lock(mutex_);
  const std::size_t in_use = asked_.in_use + asked;
  const std::size_t limit = asked_.limit > 0 ? asked_.limit : SIZE_MAX;
  if (in_use > limit) {
    fail<OutOfMemory>("out of memory on {}: {} were asked for, with {} in use, and its limit is {}. {}",
                      owner_, format_bytes(asked), format_bytes(asked_.in_use), format_bytes(limit), kRemedy);
  }
  Block block(nullptr, {&source_, size});
  if (const auto found = cached_.find(size); found != cached_.end() && !found->second.empty()) {
    if (reuse_ == Reuse::lowest) std::swap(*std::ranges::min_element(found->second), found->second.back());
    block = std::move(found->second.back());
    found->second.pop_back();
    cached_bytes_ -= size;
  } else {
    // What is left from a phase that has passed must not add to a new peak, and sizes that keep changing
    // must not pile up. A repeating step meets neither condition.
    const bool sets_peak = size >= kLargeBlock && live_bytes_ + size > peak_bytes_;
    if (sets_peak || cached_bytes_ > std::min(2 * peak_bytes_ + kAlwaysCached, limit - in_use)) drop_cache();
    block = from_system(size);
  }
  if (!block) {
    drop_cache();
    block = from_system(size);
  }
  if (!block) {
    fail<OutOfMemory>("out of memory on {}: {} ({} bytes) were asked for, with {} in use{}. {}", owner_,
                      format_bytes(asked), asked, format_bytes(live_bytes_), source_.shortage(), kRemedy);
  }
  live_bytes_ += size;
  peak_bytes_ = std::max(peak_bytes_, live_bytes_);
  asked_.in_use = static_cast<std::int64_t>(in_use);
  asked_.peak = std::max(asked_.peak, asked_.in_use);
  return block;
}

void CachingAllocator::drop_cache() {
  cached_.clear();
  cached_bytes_ = 0;
}

}  // namespace shoal::detail
