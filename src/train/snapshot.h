#pragma once

// A checkpoint that stays as it is while training goes on.

#include <optional>
#include <set>
#include <span>
#include <string>

#include "run/checkpoint.h"
#include "shoal/device.h"

namespace shoal::detail {

/// Whether `checkpoint` takes long enough to write that a snapshot pays, and the host has room for one beside
/// what `devices` hold.
bool suits_a_snapshot(const Checkpoint& checkpoint, std::span<const Device> devices);

/// On CPUs it copies nothing: the next update finds its arrays shared, and so writes to others.
Checkpoint snapshot_of(Checkpoint checkpoint);

/// The name of a weight or of optimizer state that is not finite. Only `parameters` among the weights have to
/// be: the others may be infinite, but not NaN.
std::optional<std::string> find_non_finite(const Checkpoint& checkpoint,
                                           const std::set<std::string>& parameters);

}  // namespace shoal::detail
