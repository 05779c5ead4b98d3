#pragma once

#include <cstdint>
#include <optional>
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

/// Ops that run as one pass over `size` elements. A loop that holds reductions sees the elements as rows of
/// `width`. See `kFusedOp`.
struct Loop {
  /// What a result has one value for. The sum of a column is complete only when the loop ends.
  enum class Per : std::uint8_t { element, row, column };

  struct Member {
    /// Null for a copy.
    const Node* node;
    /// Those of an elementwise op are broadcast to the shape of the result.
    std::vector<Operand> inputs;
    BlockId result;
    DType dtype;
    Per per = Per::element;
  };

  std::int64_t size = 0;
  /// 0 until a reduction joins.
  std::int64_t width = 0;
  std::vector<Member> members{};

  /// How many values a result has.
  [[nodiscard]] std::int64_t count(Per per) const;
  /// Whether it has few elements, not too many members and no reduction, so that it may join another loop.
  [[nodiscard]] bool is_short() const;
  /// Whether `later` reads any of its results.
  [[nodiscard]] bool feeds(const Loop& later) const;
  /// For two short loops: whether `later` has this one's size, and reads its results only element for
  /// element.
  [[nodiscard]] bool can_fuse_with(const Loop& later) const;
  /// Marks the blocks that it reads from outside itself.
  void mark_reads(std::vector<bool>& read) const;
  /// The fused kernel. Results that are not `kept` never reach memory.
  [[nodiscard]] Task task(const std::vector<bool>& kept) const;
};

/// The place that an op takes in a loop: the loop's size and width, and what the op's result is for.
struct Role {
  std::int64_t size = 0, width = 0;
  Loop::Per per = Loop::Per::element;

  /// Whether one loop can hold both.
  [[nodiscard]] bool agrees_with(const Role& other) const {
    return size == other.size && per == other.per && (width == other.width || width == 0 || other.width == 0);
  }
};

/// The role of an op that reads a result of `loop` through `layout`, before that result reaches memory.
/// Nothing if the loop has to end first.
std::optional<Role> role_of_reader(const Loop& loop, Loop::Per result, const Layout& layout);

/// The role of a reduction of `input`. Nothing if `node` is none that the back end's loops can hold.
std::optional<Role> role_of_reduction(const Node& node, const Type& input, const Backend& backend);

}  // namespace shoal::detail
