#pragma once

// Moves the variables of a mesh between its processes, one at a time and outside the devices. All processes
// make the call. The arrays are the first variables, or all.

#include "spmd/runner.h"

namespace shoal::detail {

/// Lets the processes that pass `receives` read all of each array, from a temporary file, even after the
/// others have ended.
Arrays gather_weights(const spmd::Runner& runner, Arrays weights, bool receives, const WaitLimit& wait);

/// Gives every process its parts of the arrays of `leader`. Those of the others are not read.
Arrays deal_variables(const spmd::Runner& runner, Arrays variables, int leader, const WaitLimit& wait);

}  // namespace shoal::detail
