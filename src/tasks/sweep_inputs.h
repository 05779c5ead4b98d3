#pragma once

// What the trials of a sweep read: the examples that validate them all, and files that must not change.

#include <filesystem>
#include <map>
#include <string>

#include "shoal/sweep.h"
#include "tasks/run_setup.h"

namespace shoal::tasks {

/// A trial with its data read, and no weights yet.
struct Trial {
  /// As if `file` held `given`.
  Trial(const Settings& given, const std::filesystem::path& file, const EarlierRuns& earlier);

  Choices choices;
  std::optional<Origin> origin;
  RunSettings settings;
  PreparedRun run;
};

class SweepInputs {
 public:
  /// Fixes in `search` what validates, so that scores compare and come neither from the test set nor from
  /// examples that starting weights trained on. Reads the data, and throws for mistakes that would fail every
  /// trial.
  SweepInputs(sweep::Search& search, std::filesystem::path file, EarlierRuns earlier, const Log& log);

  /// For `SweepOptions`.
  [[nodiscard]] const std::string& fingerprint() const { return fingerprint_; }
  [[nodiscard]] std::map<std::string, std::string> fingerprints() const;

  /// Throws IoError, which ends the sweep, if the data or the starting weights are not what they were at
  /// first.
  [[nodiscard]] Trial read(const sweep::Task& task) const;

 private:
  /// One way to read the data. Trials differ in that if the space has settings such as `ignore` or `init`.
  struct Reading {
    /// Of a trial that reads it so.
    Settings settings;
    std::map<std::string, std::string> fingerprints;
    TrainingData data;
    /// Without weights.
    SavedModel model;
    /// What the starting weights held out.
    std::optional<std::uint64_t> inherited_seed;
  };

  void inspect(const sweep::Search& search);
  [[nodiscard]] Reading inspect(const Settings& given, const std::string& metric) const;
  [[nodiscard]] std::string name_of(const Settings& trial) const;
  [[nodiscard]] std::map<std::string, std::string> fingerprints_of(const Trial& trial,
                                                                   const Settings& given) const;

  std::filesystem::path file_;
  EarlierRuns earlier_;
  /// The names in the space that decide how the data is read.
  std::vector<std::string> varied_;
  /// By `name_of`. The first one read gives `fingerprint_`.
  std::map<std::string, Reading> readings_;
  std::string first_, fingerprint_;
};

}  // namespace shoal::tasks
