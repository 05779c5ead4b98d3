#pragma once

#include <filesystem>

#include "shoal/profile.h"

namespace shoal::cli {

/// Logs the table of time by op, and writes the trace to `file`.
void report_profile(const Profiler& profiler, const std::filesystem::path& file);

}  // namespace shoal::cli
