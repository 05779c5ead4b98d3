#pragma once

#include <vector>

#include "compile/schedule.h"

namespace shoal::detail {

/// Gives the steps of `program`, one for each task, their addresses, and sets its arena size and its donors.
/// A block's memory is used again after its last read, by that very step if its kernel allows.
void plan_memory(const Schedule& schedule, const std::vector<bool>& donated, const Backend& backend,
                 Program& program);

}  // namespace shoal::detail
