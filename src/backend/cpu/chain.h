#pragma once

// A chain runs several ops of f32 on a block of vectors that stays in the processor's registers. Each of its
// links ends by calling the next with the block as its arguments, which the compiler turns into a jump. So an
// op costs little more than its arithmetic, and yet no code is generated.

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "backend/cpu/instruction.h"

namespace shoal::detail::cpu {

/// The code of a link, for a whole block and for one vector of what is left of a tile. The functions' real
/// types depend on the instruction set.
struct LinkCode {
  void (*block)() = nullptr;
  void (*rest)() = nullptr;
};

struct Link {
  LinkCode code;
  /// Where its operands lie, as places in the table of tiles.
  std::array<std::uint32_t, kMostOperands> slots{};
  /// By operand: 0 if all blocks read the start of its tile, and else -1.
  std::array<std::int8_t, kMostOperands> advances{};
  /// The op's number attribute, and 1 minus it.
  float parameter = 0, complement = 1;
};

/// An elementwise op as a link, by the operand that is in the registers: the first or the second.
using VectorOp = std::array<LinkCode, 2>;

/// The ops that are written in the widest vectors of this processor.
std::optional<VectorOp> find_vector_op(std::string_view op, DType dtype);
/// Those of them that come from SLEEF, all for f32.
std::optional<VectorOp> find_library_op(std::string_view op);

/// What a chain needs besides its ops.
struct ChainKit {
  /// The first three work on their one operand.
  LinkCode load, store, prefetch, end;
  /// Runs the chain that starts at `first` on `count` elements. An element's result does not depend on its
  /// position.
  void (*run)(const Link* first, std::byte* const* tiles, std::int64_t count);
  std::int64_t block_elements;
};

ChainKit chain_kit();

}  // namespace shoal::detail::cpu
