#pragma once

#include <vector>

#include "compile/placer.h"

namespace shoal::detail {

/// A device for each `needed` node, from those `allowed` for its anchor. With `options.automatic` it is the
/// one where the node would finish first, and otherwise the first. Throws OutOfMemory if a node fits on none.
Placements choose_devices(const Flow& flow, const std::vector<bool>& needed,
                          const std::vector<std::vector<DeviceName>>& allowed,
                          const PlacementOptions& options, const WaitLimit& limit);

}  // namespace shoal::detail
