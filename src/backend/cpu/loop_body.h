#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "backend/cpu/chain.h"
#include "backend/cpu/instruction.h"
#include "graph/graph.h"

namespace shoal::detail::cpu {

/// What a fused loop does with each tile. Its steps name tiles by their slots in a table: first those of the
/// inputs, then those of the outputs, and then the temporaries. What a run reads lies in few cache lines,
/// since a short kernel spends most of its time on fetching them.
struct LoopBody {
  /// How the loop comes by an input.
  enum class Source : std::uint8_t {
    /// All elements are the same.
    scalar,
    /// It is read from memory, far enough for prefetching to pay.
    stream,
    other,
  };

  struct Step {
    enum class Kind : std::uint8_t { chain, instruction, sum };

    Kind kind;
    /// The chain's first link, the slot of the instruction's result, or the number of the sum.
    std::uint32_t place;
    std::array<std::uint32_t, kMostOperands> operands{};
    Instruction instruction = nullptr;
  };

  /// `has_long_outputs` says whether prefetching those pays.
  LoopBody(const Graph& graph, std::span<const Source> sources, bool has_long_outputs);

  [[nodiscard]] std::size_t slots() const { return inputs + outputs + temporaries; }
  /// Whether no op reads the input once the output is written.
  [[nodiscard]] bool can_overwrite(std::size_t input, std::size_t output) const {
    return written_by[output] && last_read_by[input] <= *written_by[output];
  }

  std::size_t inputs, outputs, temporaries = 0;
  /// The bytes of the largest element.
  std::size_t widest = 1;
  ChainKit kit = chain_kit();
  std::vector<Step> steps;
  std::vector<Link> links;
  /// By output. It is 0 for a sum.
  std::vector<std::int32_t> element_bytes;
  /// The outputs that are sums of columns, which get their result only when all tiles are done.
  std::vector<std::size_t> sums;
  /// By input: whether it is a scalar that only chains read, for which one block of a tile is enough.
  std::vector<bool> needs_one_block;
  /// The places of ops in their order: by input, the last that reads it, and by output, the one that writes
  /// its elements.
  std::vector<std::size_t> last_read_by;
  std::vector<std::optional<std::size_t>> written_by;
};

}  // namespace shoal::detail::cpu
