#pragma once

#include "base/cgroup.h"
#include "base/topology.h"

namespace shoal::detail {

/// What one of several processes on this host gets.
struct CoreShare {
  int count = 1;
  /// Empty unless each process can have whole cores of its own.
  CpuSet cpus;
};
CoreShare share_of_cores(int process, int processes);

/// Cuts `usable_cores()` to this process's share, unless its launcher has bound it to some. 0 processes are
/// unknown.
void share_cores(int processes);

/// False under a quota or a share, where the cores in the affinity mask belong to others too.
bool owns_its_cores();

}  // namespace shoal::detail
