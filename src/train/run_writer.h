#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <functional>
#include <future>
#include <optional>
#include <string>

#include "base/function_ref.h"
#include "run/folder_lock.h"
#include "run/run_folder.h"
#include "train/run_state.h"

namespace shoal::detail {

/// Keeps a run's folder up to date, for as long as this worker is the one that writes it. Otherwise, and
/// without a folder, its functions do nothing.
class RunWriter {
 public:
  /// How long a checkpoint holds training up. `briefly`, a large one is written while training goes on, and
  /// its failure shows in a later call.
  enum class Pause : std::uint8_t { until_written, briefly };

  explicit RunWriter(const TrainerOptions& options)
      : options_(options),
        path_(options.out.empty() ? options.out : std::filesystem::absolute(options.out)) {}
  RunWriter(const RunWriter&) = delete;
  RunWriter& operator=(const RunWriter&) = delete;
  /// Waits for a checkpoint that is being written, and logs its failure.
  ~RunWriter();

  /// All workers call it in each new group. Gives the newest checkpoint of a folder that this worker has just
  /// opened, unless the job wrote it and still has a newer state in memory, which a `founding` group has not.
  /// `given` is the model that the Trainer was given, or null; see `CheckpointStore::load`.
  std::optional<Checkpoint> elect(bool founding, const FlatModel* given);
  /// Once `state` is the group's: brings a folder that was just opened into line with it. Throws rather than
  /// roll back a run that this job did not write.
  void begin(const RunState& state);

  /// The newest checkpoint of the folder that this worker holds. Call `elect` first.
  [[nodiscard]] std::optional<Checkpoint> newest() const {
    return folder_ ? folder_->load_checkpoint(options_.log) : std::nullopt;
  }
  /// The folder that this worker holds, if any.
  [[nodiscard]] const std::optional<RunFolder>& folder() const { return folder_; }
  /// The folder if this worker may write it now, and otherwise null.
  [[nodiscard]] RunFolder* writable() { return writes() ? &*folder_ : nullptr; }
  /// Whether any worker writes a folder.
  [[nodiscard]] bool job_has_folder() const { return job_has_folder_; }
  /// Whether the default interval between checkpoints has passed.
  [[nodiscard]] bool wants_checkpoint() const;

  [[nodiscard]] bool is_logged(const StepReport& report, bool is_last) const {
    return report.step % options_.log_every == 0 || is_last || report.validation;
  }
  /// Writes the line of the last step, if that is logged.
  void record(const RunState& state, bool is_last);
  /// Throws Diverged rather than save what is not finite.
  void save_checkpoint(const RunState& state, Pause pause = Pause::until_written);
  /// The same for a state that `is_in_parts`. All workers call it, and each writer reads the parts of the
  /// others straight into its file. A writer's IoError is thrown only after `afterwards`, so that the workers
  /// stay in step through the collectives of that.
  void save_from_parts(const RunState& state, Pause pause, FunctionRef<void()> afterwards);
  void save_results(NamedArrays weights, const TrainingSummary& summary,
                    std::optional<std::int64_t> planned_steps);

  /// Throws Diverged if a weight is not finite. A step looks only at its loss, which a bad gradient spoils
  /// one step later.
  void check_finite(const RunState& state);
  /// Throws Diverged if `loss` is not finite. Finite weights can give such a loss, so if they were just
  /// saved, their checkpoint is set aside.
  void check_loss(const RunState& state, double loss, const std::string& which);
  /// Throws Diverged rather than let a finished run's model be replaced by one whose loss has blown up.
  void check_extension(const RunState& state);
  /// A sentence to add to an error, with a space before it. When the job has ended, its writer may be among
  /// the lost workers, so the others look into the folder themselves.
  [[nodiscard]] std::string what_is_kept(bool job_has_ended = false) const;

 private:
  using Clock = std::chrono::steady_clock;

  [[nodiscard]] bool writes() const { return folder_ && begun_ && lock_->is_held(); }
  /// Gives each folder of the job's workers one holder, however many of them see it.
  void elect_lock_holders();
  /// Runs `save` if this worker writes.
  void write(FunctionRef<void()> save);
  [[nodiscard]] bool lacks_checkpoint(const RunState& state) const {
    return saved_step_ != state.step() && writes();
  }
  /// The weights that a checkpoint leaves to a file of their own.
  [[nodiscard]] std::vector<std::string> fixed_paths(const RunState& state) const;
  /// `save` writes the checkpoint of the present step.
  void start_saving(const RunState& state, bool in_background, std::function<void()> save);
  void start_from_parts(const RunState& state, Pause pause);
  void write_checkpoint(const Checkpoint& checkpoint, const std::vector<std::string>& fixed);
  void await_checkpoint(const Log& log);
  void await_checkpoint() { await_checkpoint(options_.log); }
  [[noreturn]] void not_finite(const std::string& name, std::int64_t step);
  [[noreturn]] void diverged(const std::string& symptom);

  const TrainerOptions& options_;
  /// The program may change its working directory.
  std::filesystem::path path_;
  std::unique_ptr<FolderLock> lock_;
  std::optional<RunFolder> folder_;
  bool begun_ = false, job_has_folder_ = false;
  std::optional<std::int64_t> saved_step_;
  /// While another worker writes: the latest lines, in case it dies before it has written them.
  std::deque<StepReport> unwritten_;
  Clock::time_point saved_at_ = Clock::now();
  /// The checkpoint that is being written. Nothing else touches the folder's checkpoints meanwhile.
  std::future<void> pending_;
  std::int64_t pending_step_ = 0;
  /// Its thread sets it once the file is complete, which may be before a mesh's other writers are done.
  bool is_pending_written_ = false;
};

}  // namespace shoal::detail
