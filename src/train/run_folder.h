#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

#include "data/file.h"
#include "shoal/trainer.h"
#include "train/checkpoint.h"

namespace shoal::detail {

/// `log`, or one that writes to stderr.
Log log_or_default(Log log);

/// The folder of a run, locked against other writers while this object lives.
class RunFolder {
 public:
  /// Throws if the folder is in use, or if it holds a run and `resume` is false. Changes nothing in a run.
  RunFolder(std::filesystem::path path, bool resume);

  /// Nothing if training never began here.
  [[nodiscard]] std::optional<Checkpoint> load_checkpoint(const Log& log) const;

  /// Makes ready to go on after `step`: clears away what a crash left past it, and writes the settings,
  /// logging those that changed. Call it before anything below.
  void begin(std::int64_t step, const Settings& settings, const Log& log);

  void record(const StepReport& report);
  void save_checkpoint(const Checkpoint& checkpoint);
  /// Sets the checkpoint of `step` aside if there is an earlier one. Gives the step of the newest that is
  /// left.
  std::int64_t retreat_from(std::int64_t step);
  void save_model(const Weights& weights) const;
  /// Marks the run as finished, until it takes another step.
  void save_summary(const TrainingSummary& summary);
  void mark_unfinished();

 private:
  [[nodiscard]] bool has_results() const;
  /// A run that failed in its first step, as for lack of memory, has nothing to lose: any other may replace
  /// it.
  [[nodiscard]] bool never_stepped() const;

  std::filesystem::path path_;
  File lock_;
  CheckpointStore checkpoints_;
  std::optional<File> metrics_;
  bool finished_;
};

}  // namespace shoal::detail
