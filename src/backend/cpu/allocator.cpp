#include "backend/cpu/allocator.h"

#include <algorithm>
#include <bit>

#include <sys/mman.h>

#include "base/numeric.h"
#include "base/text.h"

namespace shoal::detail::cpu {
namespace {

constexpr std::size_t kHugePage = std::size_t{2} << 20;
constexpr std::size_t kAlwaysCached = std::size_t{32} << 20;

/// Eight classes for each power of two.
std::size_t size_class(std::size_t bytes) {
  return round_up(std::max(bytes, kAlignment), std::max(std::bit_floor(bytes) / 8, kAlignment));
}

std::byte* from_system(std::size_t size) {
  const std::size_t alignment = size >= kHugePage ? kHugePage : kAlignment;
  void* data = nullptr;
  if (posix_memalign(&data, alignment, size) != 0) return nullptr;
#ifdef MADV_HUGEPAGE
  // Fewer page faults on first use, and fewer TLB misses after. The system is free to refuse.
  if (size >= kHugePage) madvise(data, size, MADV_HUGEPAGE);
#endif
  count_system_allocation();
  return static_cast<std::byte*>(data);
}

}  // namespace

Buffer CachingAllocator::allocate(std::size_t bytes) {
  const std::size_t size = size_class(bytes);
  return {take(size, bytes).release(), [this, size](std::byte* data) {
            Block block(data);
            const std::lock_guard lock(mutex_);
            cached_[size].push_back(std::move(block));
            cached_bytes_ += size;
            live_bytes_ -= size;
          }};
}

CachingAllocator::Block CachingAllocator::take(std::size_t size, std::size_t asked) {
  const std::lock_guard lock(mutex_);
  Block block;
  if (const auto found = cached_.find(size); found != cached_.end() && !found->second.empty()) {
    block = std::move(found->second.back());
    found->second.pop_back();
    cached_bytes_ -= size;
  } else {
    // Sizes that keep changing must not pile up; the phases of a repeating step stay well below this.
    if (cached_bytes_ > 2 * peak_bytes_ + kAlwaysCached) drop_cache();
    block.reset(from_system(size));
  }
  if (!block) {
    drop_cache();
    block.reset(from_system(size));
  }
  if (!block) {
    fail<OutOfMemory>(
        "out of memory on {}: {} ({} bytes) were asked for, with {} in use. Use a smaller batch or model, "
        "more shards, or remat.",
        owner_, format_bytes(asked), asked, format_bytes(live_bytes_));
  }
  live_bytes_ += size;
  peak_bytes_ = std::max(peak_bytes_, live_bytes_);
  return block;
}

void CachingAllocator::drop_cache() {
  cached_.clear();
  cached_bytes_ = 0;
}

}  // namespace shoal::detail::cpu
