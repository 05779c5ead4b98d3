#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

#include "data/file.h"
#include "shoal/trainer.h"
#include "train/checkpoint.h"

namespace shoal::detail {

/// The folder of a run, for the holder of its FolderLock.
class RunFolder {
 public:
  /// Throws if it holds a run and `resume` is false. Changes nothing in a run.
  RunFolder(std::filesystem::path path, bool resume);

  /// Nothing if training never began here.
  [[nodiscard]] std::optional<Checkpoint> load_checkpoint(const Log& log) const;

  [[nodiscard]] std::optional<std::int64_t> newest_checkpoint() const { return checkpoints_.newest_step(); }
  /// A run that failed in its first step, as for lack of memory, has nothing to lose: any other may replace
  /// it.
  [[nodiscard]] bool never_stepped() const;

  /// Makes ready to go on after `step`: clears away what a crash left past it, and writes the settings,
  /// logging those that changed. Call it before anything below.
  void begin(std::int64_t step, const Settings& settings, const Log& log);

  /// A step that has its line already gets no second one.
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

  std::filesystem::path path_;

  CheckpointStore checkpoints_;
  std::optional<File> metrics_;
  std::int64_t recorded_ = 0;
  bool finished_;
};

}  // namespace shoal::detail
