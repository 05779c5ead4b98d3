#include "train/run_writer.h"

#include <algorithm>
#include <cmath>

#include "base/fail.h"
#include "base/log.h"
#include "cluster/collectives.h"
#include "cluster/job.h"
#include "train/identity.h"
#include "train/remote_shards.h"
#include "train/snapshot.h"

namespace shoal::detail {
namespace {

constexpr std::chrono::minutes kDefaultCheckpointInterval{1};

}  // namespace

RunWriter::~RunWriter() {
  try {
    await_checkpoint(log_or_default({}));
  } catch (const std::exception& error) {
    log_or_default({})(
        fmt::format("warning: the checkpoint of step {} was not saved: {}", pending_step_, error.what()));
  }
}

void RunWriter::elect_lock_holders() {
  const std::string job = Job::current() != nullptr ? Job::current()->id() : "";
  if (lock_ && !lock_->is_held()) lock_.reset();
  if (!lock_ && !path_.empty()) lock_ = FolderLock::try_to_take(path_, job);
  // The "=" tells a holder without a name from no holder.
  const std::vector<std::string> holders =
      gather_texts("choosing who writes", lock_ ? "=" + lock_->holder() : "", options_.wait);

  // A folder that none of the group holds is claimed by the first of those who see it.
  const std::string seen = lock_ || path_.empty() ? "" : "=" + FolderLock::holder_of(path_);
  const bool orphaned = !seen.empty() && std::ranges::count(holders, seen) == 0;
  const std::vector<std::string> orphans =
      gather_texts("finding folders without a writer", orphaned ? seen : "", options_.wait);
  if (orphaned && std::ranges::find(orphans, seen) - orphans.begin() == process_index()) {
    if (!job.empty() && seen.starts_with("=" + job)) FolderLock::revoke(path_);
    lock_ = FolderLock::try_to_take(path_, job);
    if (!lock_) {
      fail("{} is in use by a run that is still training. Stop that run first, or choose another folder.",
           path_.string());
    }
  }
  job_has_folder_ = !std::ranges::all_of(holders, &std::string::empty) ||
                    !std::ranges::all_of(orphans, &std::string::empty);
}

std::optional<Checkpoint> RunWriter::elect(bool founding, const FlatModel* given) {
  await_checkpoint();
  if (!writes()) {
    folder_.reset();
    saved_step_.reset();
    begun_ = false;
  }
  elect_lock_holders();
  if (!lock_ || folder_) return std::nullopt;
  using enum RunFolder::IfExists;
  // A folder that this job has adopted holds its own run, which a new writer must not remove.
  const bool goes_on = options_.resume || lock_->is_inherited();
  folder_.emplace(path_, goes_on ? resume : options_.overwrite ? overwrite : refuse);
  if (lock_->is_inherited() && !founding && !folder_->never_stepped()) {
    saved_step_ = folder_->newest_checkpoint();
    return std::nullopt;
  }
  NamedArrays spare;
  for (std::size_t i = 0; given != nullptr && i < given->paths.size(); ++i)
    spare[given->paths[i]] = given->leaves[i];
  std::optional<Checkpoint> checkpoint = folder_->load_checkpoint(options_.log, spare);
  if (checkpoint) saved_step_ = checkpoint->step;
  return checkpoint;
}

void RunWriter::begin(const RunState& state) {
  if (!folder_ || begun_) return;
  if (!lock_->is_inherited() && saved_step_ > state.step()) {
    fail(
        "{} has reached step {}, but the job is at step {}. Join with another folder, or resume from this "
        "one in a new job.",
        options_.out.string(), *saved_step_, state.step());
  }
  lock_->adopt();
  begun_ = true;
  folder_->begin(state.step(), settings_of(options_), settings_of({}), options_.log);
  if (options_.on_begin) options_.on_begin(path_, state.step());
  if (saved_step_ > state.step()) saved_step_ = folder_->newest_checkpoint();
  // The last writer may have died before it wrote these lines.
  for (const StepReport& report : std::exchange(unwritten_, {})) {
    if (report.step <= state.step()) folder_->record(report);
  }
  if (state.is_between_steps()) record(state, false);
  // With a checkpoint from the start, every resume is checked against one, and every failure leaves one.
  if (!lock_->is_inherited() || !saved_step_) save_checkpoint(state);
}

bool RunWriter::wants_checkpoint() const {
  return folder_ && options_.checkpoint_every == 0 && Clock::now() - saved_at_ >= kDefaultCheckpointInterval;
}

void RunWriter::record(const RunState& state, bool is_last) {
  if (pending_.valid() && pending_.wait_for(std::chrono::seconds(0)) == std::future_status::ready)
    await_checkpoint();
  const std::optional<StepReport>& report = state.report();
  if (!report || !is_logged(*report, is_last)) return;
  if (writes()) return folder_->record(*report, is_last);
  unwritten_.push_back(*report);
  if (std::ssize(unwritten_) > std::max(options_.servers.snapshot_every, options_.local.steps))
    unwritten_.pop_front();
}

void RunWriter::save_checkpoint(const RunState& state, Pause pause) {
  await_checkpoint();
  if (!state.can_checkpoint()) return;
  if (lacks_checkpoint(state)) {
    Checkpoint checkpoint = state.checkpoint();
    const bool in_background = pause == Pause::briefly && suits_a_snapshot(checkpoint, options_.devices);
    if (in_background) checkpoint = snapshot_of(std::move(checkpoint));
    start_saving(state, in_background,
                 [this, checkpoint = std::move(checkpoint), parameters = state.parameter_names(),
                  fixed = fixed_paths(state)] {
                   detail::check_finite(checkpoint, parameters);
                   write_checkpoint(checkpoint, fixed);
                 });
  }
  saved_at_ = Clock::now();
}

void RunWriter::save_from_parts(const RunState& state, Pause pause, FunctionRef<void()> afterwards) {
  std::exception_ptr disk_error;
  const auto hold_disk_error = [&](FunctionRef<void()> action) {
    try {
      action();
    } catch (const IoError&) {
      disk_error = std::current_exception();
    }
  };
  hold_disk_error([&] { await_checkpoint(); });
  if (job_has_folder_) hold_disk_error([&] { start_from_parts(state, pause); });
  afterwards();
  if (disk_error) std::rethrow_exception(disk_error);
}

void RunWriter::start_from_parts(const RunState& state, Pause pause) {
  Checkpoint checkpoint = state.checkpoint();
  const bool reads = lacks_checkpoint(state);
  const bool can_go_on = pause == Pause::briefly && suits_a_snapshot(checkpoint, options_.devices);
  const std::vector<Note> answers = gather_notes(fmt::format("the checkpoint of step {}", state.step()),
                                                 {reads ? 1.0 : 0.0, can_go_on ? 1.0 : 0.0}, options_.wait);
  const bool in_background = std::ranges::all_of(answers, [](const Note& answer) { return answer[1] > 0; });
  if (in_background) checkpoint = snapshot_of(std::move(checkpoint));
  Arrays own;
  for (const Array* x : checkpoint.arrays()) own.push_back(*x);
  auto shards =
      std::make_shared<RemoteShards>(std::move(own), processes_that_say_yes(answers), options_.wait);
  for (std::size_t index = 0; Array * x : checkpoint.arrays()) *x = shards->readable(index++);
  start_saving(state, in_background,
               [this, shards = std::move(shards), reads,
                checkpoint = checked_when_read(std::move(checkpoint), state.parameter_names()),
                fixed = fixed_paths(state)] {
                 if (reads) write_checkpoint(checkpoint, fixed);
                 shards->finish();
               });
  saved_at_ = Clock::now();
}

std::vector<std::string> RunWriter::fixed_paths(const RunState& state) const {
  const bool has_frozen = !options_.frozen.empty() && !options_.adapters_only;
  return has_frozen ? state.train_step().fixed_paths() : std::vector<std::string>();
}

void RunWriter::write_checkpoint(const Checkpoint& checkpoint, const std::vector<std::string>& fixed) {
  folder_->save_checkpoint(checkpoint, fixed);
  is_pending_written_ = true;
}

void RunWriter::start_saving(const RunState& state, bool in_background, std::function<void()> save) {
  pending_step_ = state.step();
  // What `save` holds goes as soon as it is written, and not with the future.
  pending_ = std::async(in_background ? std::launch::async : std::launch::deferred,
                        [save = std::move(save)]() mutable { std::exchange(save, nullptr)(); });
  if (!in_background) await_checkpoint();
}

void RunWriter::await_checkpoint(const Log& log) {
  if (!pending_.valid()) return;
  std::future<void> ended = std::move(pending_);
  const auto note_outcome = [&] {
    if (std::exchange(is_pending_written_, false) && writes()) saved_step_ = pending_step_;
  };
  const auto give_up = [&](const Error& cause) {
    note_outcome();
    if (writes() && saved_step_ != pending_step_)
      log(fmt::format("warning: the checkpoint of step {} was not saved: {}", pending_step_, cause.what()));
  };
  try {
    ended.get();
    note_outcome();
  } catch (const NotFinite& array) {
    not_finite(array.what(), pending_step_);
  } catch (const IoError&) {
    // If this worker froze in the middle, its successor has cleared the temporary file away.
    if (writes()) throw;
  } catch (const WorkerLost& loss) {
    // The group has failed, as it has after a cancelled wait, so the next collective throws.
    give_up(loss);
  } catch (const Cancelled& cancellation) {
    give_up(cancellation);
  }
}

void RunWriter::save_results(NamedArrays weights, const TrainingSummary& summary,
                             std::optional<std::int64_t> planned_steps) {
  write([&] {
    folder_->save_model({std::move(weights), options_.metadata});
    folder_->save_summary(summary, planned_steps);
  });
}

void RunWriter::write(FunctionRef<void()> save) {
  try {
    if (writes()) save();
  } catch (const IoError&) {
    // If this worker froze in the middle, its successor has cleared the temporary file away.
    if (writes()) throw;
  }
}

void RunWriter::check_finite(const RunState& state) {
  const Checkpoint present{
      .model = {state.to_store(state.train_step().weights()), {}},
      .optimizer = state.strategy().is_in_parts() ? NamedArrays() : state.train_step().optimizer_state()};
  try {
    detail::check_finite(present, state.parameter_names());
  } catch (const NotFinite& array) {
    not_finite(array.what(), state.step());
  }
}

void RunWriter::not_finite(const std::string& name, std::int64_t step) {
  diverged(fmt::format("\"{}\" is not finite after step {}", name, step));
}

void RunWriter::check_loss(const RunState& state, double loss, const std::string& which) {
  if (std::isfinite(loss)) return;
  await_checkpoint();
  if (saved_step_ == state.step() && writes()) saved_step_ = folder_->roll_back_from(state.step());
  diverged(fmt::format("the {} is {}", which, loss));
}

void RunWriter::check_extension(const RunState& state) {
  if (writes() && folder_->is_worse_than_finished(state.step()))
    diverged(fmt::format("the loss of step {} is far above that of the finished run that it extends",
                         state.step()));
}

void RunWriter::diverged(const std::string& symptom) {
  if (writes()) saved_step_ = folder_->roll_back_to_healthy();
  fail<Diverged>("{}. Lower the learning rate, or check the data.{}", symptom, what_is_kept());
}

std::string RunWriter::what_is_kept(bool job_has_ended) const {
  const bool looks = job_has_ended && !folder_ && !path_.empty();
  const std::optional<std::int64_t> step = looks ? RunFolder::newest_checkpoint_in(path_) : saved_step_;
  return step ? fmt::format(" {} keeps the checkpoint of step {}.", options_.out.string(), *step) : "";
}

}  // namespace shoal::detail
