#pragma once

#include <filesystem>
#include <optional>

namespace shoal::detail {

/// The tightest CPU quota, rounded up to cores, over the cgroups that the file `membership` lists.
std::optional<int> cgroup_core_limit(const std::filesystem::path& membership,
                                     const std::filesystem::path& mount);

}  // namespace shoal::detail
