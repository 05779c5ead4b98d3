#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "runtime/backend.h"

namespace shoal::detail {

/// Where a device's blocks come from.
class MemorySource {
 public:
  MemorySource() = default;
  MemorySource(const MemorySource&) = delete;
  MemorySource& operator=(const MemorySource&) = delete;
  virtual ~MemorySource() = default;

  /// Null if there is no room.
  virtual std::byte* take(std::size_t size) = 0;
  virtual void give_back(std::byte* block, std::size_t size) noexcept = 0;
  /// A clause for the error after `take` has failed, or nothing.
  [[nodiscard]] virtual std::string shortage() { return {}; }
};

/// Keeps freed blocks by size class, so that a steady step takes nothing from the system and finds its
/// memory in the cache. It has to outlive its buffers.
class CachingAllocator {
 public:
  /// Which of the free blocks of a size comes next.
  enum class Reuse : std::uint8_t {
    /// It may still be in the processor's caches.
    latest,
    /// A step that repeats gets the same addresses again.
    lowest,
  };

  /// `owner` names the device in errors.
  CachingAllocator(std::string owner, MemorySource& source, Reuse reuse)
      : owner_(std::move(owner)), source_(source), reuse_(reuse) {}

  Buffer allocate(std::size_t bytes);
  [[nodiscard]] DeviceMemory memory() const;
  void limit(std::size_t bytes);

 private:
  struct Free {
    void operator()(std::byte* data) const { source->give_back(data, size); }
    MemorySource* source;
    std::size_t size;
  };
  using Block = std::unique_ptr<std::byte, Free>;

  Block from_system(std::size_t size);
  Block take(std::size_t size, std::size_t asked);
  void drop_cache();

  std::string owner_;
  MemorySource& source_;
  Reuse reuse_;
  mutable std::mutex mutex_;
  std::unordered_map<std::size_t, std::vector<Block>> cached_;
  std::size_t cached_bytes_ = 0;
  std::size_t live_bytes_ = 0;
  std::size_t peak_bytes_ = 0;
  /// What was asked for, which a memory plan can foresee. The rest of a block is never touched.
  DeviceMemory asked_;
};

}  // namespace shoal::detail
