#include "base/dataflow.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include "base/fail.h"
#include "base/spare_threads.h"
#include "base/waiting.h"
#include "base/watch.h"

namespace shoal::detail {

Dataflow::Lane Dataflow::add_lane(int width) {
  widths_.push_back(width);
  return widths_.size() - 1;
}

Dataflow::Job Dataflow::add_job(Lane lane, const std::vector<Job>& before, std::string awaited) {
  for (const Job earlier : before) jobs_[earlier].successors.push_back(jobs_.size());
  const std::size_t dependencies = before.size() + (awaited.empty() ? 0 : 1);
  jobs_.push_back({lane, dependencies, std::move(awaited)});
  return jobs_.size() - 1;
}

/// A thread goes on with what its job made ready, and calls for help only when it leaves a ready job behind.
class Dataflow::Run : public std::enable_shared_from_this<Run> {
 public:
  using Lock = std::unique_lock<std::mutex>;

  Run(const Dataflow& flow, FunctionRef<void(Job, const WaitLimit&)> work)
      : flow_(flow), work_(work), lanes_(flow.widths_.size()), unfinished_(flow.jobs_.size()) {
    for (const Entry& entry : flow.jobs_) missing_.push_back(entry.dependencies + 1);
    for (Job job = 0; job < missing_.size(); ++job) count_down(job);
  }

  void cancel() const { limit_.cancellation.cancel(); }

  void release(Job job) {
    const Lock lock(mutex_);
    if (unfinished_ == 0 || failed_) return;
    count_down(job);
    // Until the caller has begun, it will find the job by itself.
    if (begun_) call_for_help();
  }

  void take_part() {
    Lock lock(mutex_);
    begun_ = true;
    for (drain(lock); unfinished_ > 0 && !failed_; drain(lock)) {
      caller_idle_ = true;
      try {
        wait_until(changed_, lock, limit_, "", [&] { return !caller_idle_ || unfinished_ == 0 || failed_; });
      } catch (const Cancelled&) {
        // A job that runs says better what was cut short.
        changed_.wait(lock, [&] { return helpers_ == 0; });
        if (unfinished_ > 0) fail_with(std::make_exception_ptr(Cancelled(describe_wait())));
      }
      caller_idle_ = false;
    }
    // A helper that has not begun touches nothing of the caller's once the run is over.
    changed_.wait(lock, [&] { return running_ == 0; });
    // Taken out, so that a helper that outlives this call does not destroy what the caller catches.
    if (failed_) std::rethrow_exception(std::exchange(error_, nullptr));
  }

 private:
  struct LaneState {
    std::vector<Job> ready;
    std::size_t taken = 0;
    int running = 0;
  };

  void count_down(Job job) {
    if (--missing_[job] == 0) lanes_[flow_.jobs_[job].lane].ready.push_back(job);
  }

  [[nodiscard]] std::optional<Lane> open_lane() const {
    for (Lane lane = 0; lane < lanes_.size() && unfinished_ > 0 && !failed_; ++lane) {
      const LaneState& state = lanes_[lane];
      if (state.taken < state.ready.size() &&
          (flow_.widths_[lane] == 0 || state.running < flow_.widths_[lane]))
        return lane;
    }
    return std::nullopt;
  }

  void call_for_help() {
    if (!open_lane()) return;
    if (std::exchange(caller_idle_, false)) return changed_.notify_one();
    try {
      run_on_spare_thread([self = shared_from_this()] {
        Lock lock(self->mutex_);
        self->drain(lock);
        if (--self->helpers_ == 0 || self->running_ == 0) self->changed_.notify_one();
      });
      ++helpers_;
    } catch (const Error&) {
      fail_with(std::current_exception());
    }
  }

  void drain(Lock& lock) {
    while (const std::optional<Lane> lane = open_lane()) {
      LaneState& state = lanes_[*lane];
      const Job job = state.ready[state.taken++];
      ++state.running;
      ++running_;
      if (*lane != kInstant) call_for_help();
      lock.unlock();
      std::exception_ptr error;
      try {
        work_(job, limit_);
      } catch (...) {
        error = std::current_exception();
      }
      lock.lock();
      --state.running;
      --running_;
      if (error) return fail_with(std::move(error));
      --unfinished_;
      for (const Job next : flow_.jobs_[job].successors) count_down(next);
    }
  }

  void fail_with(std::exception_ptr error) {
    if (!std::exchange(failed_, true)) error_ = std::move(error);
    cancel();
    changed_.notify_one();
  }

  [[nodiscard]] std::string describe_wait() const {
    for (Job job = 0; job < missing_.size(); ++job) {
      if (missing_[job] > 0 && !flow_.jobs_[job].awaited.empty())
        return fmt::format("cancelled while waiting for {}.", flow_.jobs_[job].awaited);
    }
    return "cancelled between two ops.";
  }

  const Dataflow& flow_;
  FunctionRef<void(Job, const WaitLimit&)> work_;
  WaitLimit limit_ = until_cancelled({});

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::size_t> missing_;
  std::vector<LaneState> lanes_;
  std::size_t unfinished_;
  int running_ = 0, helpers_ = 0;
  bool begun_ = false, caller_idle_ = false;
  bool failed_ = false;
  std::exception_ptr error_;
};

void Dataflow::run(const WaitLimit& limit, FunctionRef<void(Job, const WaitLimit&)> work,
                   const std::function<void(const Release&)>& on_start) const {
  if (limit.cancellation.cancelled()) fail<Cancelled>("cancelled before the run began.");
  const auto run = std::make_shared<Run>(*this, work);
  const auto start = std::chrono::steady_clock::now();
  std::atomic<bool> overdue = false;
  const Watch watch([&] {
    overdue = std::chrono::steady_clock::now() - start >= limit.timeout;
    if (overdue || limit.cancellation.cancelled()) run->cancel();
  });
  if (on_start) on_start([run](Job job) { run->release(job); });
  try {
    run->take_part();
  } catch (const Cancelled& cause) {
    if (!overdue) throw;
    fail<DeadlineExceeded>("the run took over {:g} s, and was {} If it is only slow, raise the time-out.",
                           limit.timeout.count(), cause.what());
  }
}

}  // namespace shoal::detail
