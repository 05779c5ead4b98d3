#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "compile/schedule.h"

namespace shoal::detail {

/// A value: some view of a block.
struct Operand {
  BlockId block = 0;
  Layout layout;

  friend bool operator==(const Operand&, const Operand&) = default;
};

/// Elementwise ops with one element count, which run as one pass over memory.
struct Loop {
  struct Member {
    /// Null for a copy.
    const Node* node;
    /// Broadcast to the shape of the result.
    std::vector<Operand> inputs;
    BlockId result;
    DType dtype;
  };

  std::int64_t size = 0;
  std::vector<Member> members{};

  /// Marks the blocks that it reads from outside itself.
  void mark_reads(std::vector<bool>& read) const;
  /// The fused kernel. Results that are not `kept` never reach memory.
  [[nodiscard]] Task task(const std::vector<bool>& kept) const;
};

}  // namespace shoal::detail
