#pragma once

#include <string>

namespace shoal::cli {

/// What ends the --help of `command`, or that of the program itself for an empty name.
std::string help_example(const std::string& command);

}  // namespace shoal::cli
