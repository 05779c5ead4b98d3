#pragma once

#include <vector>

#include "comm/channel.h"

namespace shoal::detail {

/// See `ProcessGroup::reduce`.
std::vector<Buffer> reduce_spread(const Channel& channel, const SpreadReduction& reduction,
                                  OperandsReady ready);
/// For operands that are all written.
std::vector<Buffer> reduce_spread(const Channel& channel, const SpreadReduction& reduction);

}  // namespace shoal::detail
