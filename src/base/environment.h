#pragma once

#include <optional>
#include <string>

namespace shoal::detail {

/// Empty if the variable is not set.
std::string environment(const char* variable);

/// Nothing if it is not set. Throws unless it is a whole number of `least` or more.
std::optional<int> environment_count(const char* variable, int least);

}  // namespace shoal::detail
