#pragma once

#include "runtime/allocator.h"

namespace shoal::detail::cpu {

/// The host's memory.
class Pages final : public MemorySource {
 public:
  std::byte* take(std::size_t size) override;
  void give_back(std::byte* block, std::size_t size) noexcept override;
};

}  // namespace shoal::detail::cpu
