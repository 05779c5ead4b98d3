#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tasks/run_settings.h"

namespace shoal::tasks {

/// The metadata of the runs that a resume or a sweep goes on with. Release 0.1.0 prepared tables and texts by
/// other rules, so its runs can go on only with what they have stored.
class EarlierRuns {
 public:
  EarlierRuns() = default;
  /// Of a run folder, or of the trials in a sweep's folder. Either may not exist yet.
  static EarlierRuns of_run(const std::filesystem::path& folder);
  static EarlierRuns of_sweep(const std::filesystem::path& folder);

  /// That of a run which chose its columns as `settings` do.
  [[nodiscard]] std::optional<Metadata> metadata_for(const RunSettings& settings) const;

 private:
  void add(const std::filesystem::path& run);

  std::map<std::string, Metadata> by_choice_;
};

}  // namespace shoal::tasks
