#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "runtime/backend.h"

namespace shoal::detail::cpu {

/// Keeps freed blocks by size class, so that a steady step takes nothing from the system and finds its
/// memory in the cache. It has to outlive its buffers.
class CachingAllocator {
 public:
  /// `owner` names the device in errors.
  explicit CachingAllocator(std::string owner) : owner_(std::move(owner)) {}

  Buffer allocate(std::size_t bytes);
  [[nodiscard]] DeviceMemory memory() const;
  void limit(std::size_t bytes);

 private:
  struct Free {
    void operator()(std::byte* data) const;
    std::size_t size;
  };
  using Block = std::unique_ptr<std::byte, Free>;

  static Block from_system(std::size_t size);
  Block take(std::size_t size, std::size_t asked);
  void drop_cache();

  std::string owner_;
  mutable std::mutex mutex_;
  std::unordered_map<std::size_t, std::vector<Block>> cached_;
  std::size_t cached_bytes_ = 0;
  std::size_t live_bytes_ = 0;
  std::size_t peak_bytes_ = 0;
  /// What was asked for, which a memory plan can foresee. The rest of a block is never touched.
  DeviceMemory asked_;
};

}  // namespace shoal::detail::cpu
