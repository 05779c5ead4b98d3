#include "backend/cpu/pages.h"

#include <cstdint>
#include <cstdlib>

#include <sys/mman.h>

#include "base/topology.h"

namespace shoal::detail::cpu {
namespace {

constexpr std::size_t kHugePage = std::size_t{2} << 20;
/// Blocks this large are pages of their own, so that freeing one gives its memory back, as malloc may not.
constexpr std::size_t kSmallestMapping = std::size_t{512} << 10;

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

std::byte* Pages::take(std::size_t size) {
  if (size < kSmallestMapping) return static_cast<std::byte*>(std::aligned_alloc(kAlignment, size));
  auto* const block = static_cast<std::byte*>(map_pages(size));
  if (block != nullptr && node_) Topology::of_this_process().prefer_node({block, size}, *node_);
  return block;
}

void Pages::give_back(std::byte* block, std::size_t size) noexcept {
  if (size >= kSmallestMapping) {
    munmap(block, size);
  } else {
    std::free(block);
  }
}

}  // namespace shoal::detail::cpu
