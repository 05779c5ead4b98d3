#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "data/file.h"
#include "sweep/schedule.h"

namespace shoal::detail {

/// A sweep on the disk, which several processes may share. Use it from one thread at a time.
class SweepFolder {
 public:
  explicit SweepFolder(std::filesystem::path path);
  /// Makes the folder, unless it holds this sweep already. Throws if it holds anything else.
  static SweepFolder open(const std::filesystem::path& path, const sweep::Search& search,
                          const std::string& fingerprint);

  [[nodiscard]] const Rules& rules() const { return rules_; }
  [[nodiscard]] std::filesystem::path run_of(const Leg& leg) const;
  /// As of the last `refresh`.
  [[nodiscard]] const SweepProgress& progress() const { return progress_; }
  /// Reads the results that have come since. Returns whether there were any.
  bool refresh();

  /// The right to run `leg`, for as long as the file is open. Nothing if another has it, or has done so.
  [[nodiscard]] std::optional<File> claim(const Leg& leg) const;
  /// What the holder of that claim wrote to it last.
  [[nodiscard]] std::string heartbeat_of(const Leg& leg) const;
  void save_result(const Leg& leg, const LegResult& result) const;
  void save_leaderboard(const sweep::Leaderboard& leaderboard) const;

 private:
  [[nodiscard]] std::filesystem::path result_of(const Leg& leg) const;
  [[nodiscard]] std::filesystem::path claim_of(const Leg& leg) const;

  std::filesystem::path path_;
  Rules rules_;
  std::vector<std::map<std::string, std::string>> trials_;
  std::map<Leg, LegResult> results_;
  SweepProgress progress_;
};

}  // namespace shoal::detail
