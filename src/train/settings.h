#pragma once

#include <filesystem>

#include "shoal/run.h"

namespace shoal::detail {

/// Writes what `read_settings` reads.
void write_settings(const std::filesystem::path& file, const Settings& settings);

}  // namespace shoal::detail
