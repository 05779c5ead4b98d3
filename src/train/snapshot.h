#pragma once

// A checkpoint that stays as it is while training goes on.

#include <set>
#include <span>
#include <stdexcept>
#include <string>

#include "run/checkpoint.h"
#include "shoal/device.h"

namespace shoal::detail {

/// Whether `checkpoint` takes long enough to write that a snapshot pays, and the host has room for one beside
/// what `devices` hold.
bool suits_a_snapshot(const Checkpoint& checkpoint, std::span<const Device> devices);

/// On CPUs it copies nothing: the next update finds its arrays shared, and so writes to others.
Checkpoint snapshot_of(Checkpoint checkpoint);

/// Its text is the name of the array.
struct NotFinite : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// Throws NotFinite for such a weight or optimizer state. Only `parameters` among the weights have to be
/// finite: the others may be infinite, but not NaN.
void check_finite(const Checkpoint& checkpoint, const std::set<std::string>& parameters);

/// For arrays that are costly to read twice: the same check, made on each piece as it is read.
Checkpoint checked_when_read(Checkpoint checkpoint, const std::set<std::string>& parameters);

}  // namespace shoal::detail
