#include "base/cores.h"

#include <algorithm>
#include <atomic>

#include <unistd.h>

#include "base/environment.h"
#include "shoal/device.h"

namespace shoal {
namespace detail {
namespace {

const std::vector<Topology::Core>& allowed_cores() { return Topology::of_this_process().cores(); }

CpuSet cpus_of(std::span<const Topology::Core> cores) {
  CpuSet cpus;
  for (const Topology::Core& core : cores) cpus.insert(cpus.end(), core.cpus.begin(), core.cpus.end());
  return cpus;
}

std::atomic<int>& core_count() {
  static std::atomic<int> count = [] {
    const auto allowed = static_cast<int>(allowed_cores().size());
    return std::min({allowed, cgroup_core_limit(kOwnCgroups, kCgroupMount).value_or(allowed),
                     environment_count("SHOAL_CPU_CORES", 1).value_or(allowed)});
  }();
  return count;
}

}  // namespace

bool owns_its_cores() { return usable_cores() == std::ssize(allowed_cores()); }

CoreShare share_of_cores(int process, int processes) {
  const int each = usable_cores() / processes;
  if (each == 0 || !owns_its_cores()) return {std::max(each, 1), {}};
  return {each, cpus_of(std::span(allowed_cores()).subspan(static_cast<std::size_t>(process) * each, each))};
}

void share_cores(int processes) {
  if (processes > 1 && std::ssize(cpus_of(allowed_cores())) >= ::sysconf(_SC_NPROCESSORS_ONLN))
    core_count() = share_of_cores(0, processes).count;
}

}  // namespace detail

int usable_cores() { return detail::core_count().load(std::memory_order_relaxed); }

}  // namespace shoal
