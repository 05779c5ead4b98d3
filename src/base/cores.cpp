#include "base/cores.h"

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <string>
#include <thread>

#include <sched.h>

#include "base/numeric.h"
#include "shoal/device.h"

namespace shoal {
namespace detail {
namespace {

/// The quota of one cgroup folder, version 2 or 1, in whole cores. "max" and -1 mean that there is none.
std::optional<int> own_quota(const std::filesystem::path& folder) {
  std::int64_t quota = 0;
  std::int64_t period = 0;
  if (!(std::ifstream(folder / "cpu.max") >> quota >> period)) {
    std::ifstream(folder / "cpu.cfs_quota_us") >> quota;
    std::ifstream(folder / "cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return std::nullopt;
  return static_cast<int>(ceil_div(quota, period));
}

int cores_in_affinity_mask() {
  cpu_set_t mask;
  if (sched_getaffinity(0, sizeof mask, &mask) == 0) return CPU_COUNT(&mask);
  return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
}

}  // namespace

std::optional<int> cgroup_core_limit(const std::filesystem::path& membership,
                                     const std::filesystem::path& mount) {
  std::optional<int> limit;
  std::ifstream lines(membership);
  std::string hierarchy;
  std::string controllers;
  std::string group;
  while (std::getline(lines, hierarchy, ':') && std::getline(lines, controllers, ':') &&
         std::getline(lines, group)) {
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos) continue;
    // Every ancestor's quota binds too.
    for (std::filesystem::path path = std::filesystem::path(group).relative_path();;
         path = path.parent_path()) {
      if (const auto quota = own_quota(mount / controllers / path))
        limit = std::min(*quota, limit.value_or(*quota));
      if (path.empty()) break;
    }
  }
  return limit;
}

}  // namespace detail

int usable_cores() {
  static const int cores = [] {
    const int allowed = detail::cores_in_affinity_mask();
    return std::min(allowed,
                    detail::cgroup_core_limit("/proc/self/cgroup", "/sys/fs/cgroup").value_or(allowed));
  }();
  return cores;
}

}  // namespace shoal
