#pragma once

// A run with LoRA stores only its adapters. Its config.toml names the folder of the other weights, which is
// called its base, and its metadata has their checksum.

#include <filesystem>
#include <string>

#include "shoal/saved_model.h"

namespace shoal::tasks {

inline constexpr const char* kBaseChecksumKey = "base_checksum";

/// Of all that a run with adapters takes from `base`: its weights and its tokens.
std::string checksum_as_base(const SavedModel& base);

/// The base of the run at `path`, which is at `moved_to` if that is given. Throws, saying which, if it is
/// gone or has another `checksum`. Its `base` is set to its folder.
SavedModel load_base(const std::filesystem::path& path, const std::string& checksum, const Log& log,
                     const std::filesystem::path& moved_to);

}  // namespace shoal::tasks
