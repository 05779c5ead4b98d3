#include "backend/cpu/allocator.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstdlib>

#include <sys/mman.h>

#include "base/numeric.h"
#include "base/text.h"

namespace shoal::detail::cpu {
namespace {

constexpr std::size_t kHugePage = std::size_t{2} << 20;
/// Blocks this large are pages of their own, so that freeing one gives its memory back, as malloc may not.
constexpr std::size_t kSmallestMapping = std::size_t{512} << 10;
constexpr std::size_t kAlwaysCached = std::size_t{32} << 20;
constexpr std::string_view kRemedy = "Use a smaller batch or model, more shards, remat or a mesh.";

/// Eight classes for each power of two.
std::size_t size_class(std::size_t bytes) {
  return round_up(std::max(bytes, kAlignment), std::max(std::bit_floor(bytes) / 8, kAlignment));
}

/// Null if the system refuses.
void* map_pages(std::size_t size) {
  // Starting on a huge page's boundary means fewer page faults on first use, and fewer TLB misses after.
  const std::size_t slack = size >= kHugePage ? kHugePage : 0;
  void* mapped = mmap(nullptr, size + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  if (slack == 0) return mapped;
  const std::size_t lead = -reinterpret_cast<std::uintptr_t>(mapped) % kHugePage;
  std::byte* data = static_cast<std::byte*>(mapped) + lead;
  if (lead > 0) munmap(mapped, lead);
  munmap(data + size, slack - lead);
#ifdef MADV_HUGEPAGE
  madvise(data, size, MADV_HUGEPAGE);
#endif
  return data;
}

}  // namespace

void CachingAllocator::Free::operator()(std::byte* data) const {
  if (size >= kSmallestMapping) {
    munmap(data, size);
  } else {
    std::free(data);
  }
}

CachingAllocator::Block CachingAllocator::from_system(std::size_t size) {
  count_system_allocation();
  return {static_cast<std::byte*>(size >= kSmallestMapping ? map_pages(size)
                                                           : std::aligned_alloc(kAlignment, size)),
          {size}};
}

Buffer CachingAllocator::allocate(std::size_t bytes) {
  const std::size_t size = size_class(bytes);
  return {take(size, bytes).release(), [this, size, bytes](std::byte* data) {
            Block block(data, {size});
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
  Block block(nullptr, {size});
  if (const auto found = cached_.find(size); found != cached_.end() && !found->second.empty()) {
    block = std::move(found->second.back());
    found->second.pop_back();
    cached_bytes_ -= size;
  } else {
    // What is left from a phase that has passed must not add to a new peak, and sizes that keep changing
    // must not pile up. A repeating step meets neither condition.
    const bool sets_peak = size >= kHugePage && live_bytes_ + size > peak_bytes_;
    if (sets_peak || cached_bytes_ > std::min(2 * peak_bytes_ + kAlwaysCached, limit - in_use)) drop_cache();
    block = from_system(size);
  }
  if (!block) {
    drop_cache();
    block = from_system(size);
  }
  if (!block) {
    fail<OutOfMemory>("out of memory on {}: {} ({} bytes) were asked for, with {} in use. {}", owner_,
                      format_bytes(asked), asked, format_bytes(live_bytes_), kRemedy);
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

}  // namespace shoal::detail::cpu
