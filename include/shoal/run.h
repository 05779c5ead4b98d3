#pragma once

// Reading what a Trainer leaves in its run folder.

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <variant>
#include <vector>

#include "shoal/weights.h"

namespace shoal {

using Setting = std::variant<bool, std::int64_t, double, std::string, std::vector<std::int64_t>,
                             std::vector<std::string>>;
using Settings = std::map<std::string, Setting>;

/// The value as on a command line: no quotes, and commas between the elements of a list.
std::string to_string(const Setting& setting);

/// Reads a TOML file of plain `key = value` lines, such as a run's config.toml.
Settings read_settings(const std::filesystem::path& file);

/// Takes progress and warnings, one line a call and without the line end. When empty they go to stderr.
using Log = std::function<void(const std::string& line)>;

/// The model of the run in `folder`: its final weights or, while it is unfinished, those of its newest
/// good checkpoint. The arrays are deferred, and the metadata is the run's `TrainerOptions::metadata`.
Weights load_run(const std::filesystem::path& folder, const Log& log = {});

}  // namespace shoal
