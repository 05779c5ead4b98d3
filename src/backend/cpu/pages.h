#pragma once

#include <optional>

#include "runtime/allocator.h"

namespace shoal::detail::cpu {

/// The host's memory.
class Pages final : public MemorySource {
 public:
  /// Large blocks come from the NUMA node `node`, if there is one. Small ones lie where they are first
  /// touched.
  explicit Pages(std::optional<int> node) : node_(node) {}

  std::byte* take(std::size_t size) override;
  void give_back(std::byte* block, std::size_t size) noexcept override;

 private:
  std::optional<int> node_;
};

}  // namespace shoal::detail::cpu
