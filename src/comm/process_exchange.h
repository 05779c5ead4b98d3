#pragma once

#include <cstddef>
#include <span>

#include "comm/channel.h"

namespace shoal::detail {

/// One rank's side of a collective.
struct Operands {
  std::span<const std::byte* const> inputs;
  std::span<std::byte* const> outputs;
};

/// Carries out `collective` for all of this process's `members`. Every process has as many, and the members
/// of the collective are those of process 0, then those of process 1, and so on.
void exchange_between_processes(const Channel& channel, const Collective& collective,
                                std::span<const Operands> members);

}  // namespace shoal::detail
