#include "base/team.h"

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdio>
#include <exception>
#include <utility>

#include "base/denormals.h"
#include "base/fail.h"
#include "base/task_clock.h"
#include "base/work_stealing.h"
#include "base/worker.h"

namespace shoal::detail {
namespace {

/// Keeps the first exception that any of several threads meets.
class FirstError {
 public:
  void guard(FunctionRef<void()> action) noexcept {
    try {
      action();
    } catch (...) {
      keep_current();
    }
  }
  void keep_current() noexcept {
    if (!failed_.exchange(true)) error_ = std::current_exception();
  }
  [[nodiscard]] bool failed() const { return failed_.load(std::memory_order_relaxed); }
  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  std::atomic<bool> failed_ = false;
  std::exception_ptr error_;
};

/// The tasks of one `parallel_for`.
class SharedLoop {
 public:
  SharedLoop(std::int64_t count, FunctionRef<void(std::int64_t)> task) : count_(count), task_(task) {}

  /// Takes tasks until none is left.
  void drain() {
    const FlushDenormals flush;
    error_.guard([&] {
      for (std::int64_t index = next_++; index < count_ && !error_.failed(); index = next_++) task_(index);
    });
  }

  /// Drains here and on up to `wanted` idle workers. Each worker that wakes takes half of the others with it,
  /// so all are at work after a logarithmic time. The call stacks remember who was claimed.
  void share(std::span<Worker* const> workers, std::int64_t wanted) {
    for (; wanted > 0 && !workers.empty() && next_ < count_; workers = workers.subspan(1)) {
      Worker& worker = *workers.front();
      bool claimed = false;
      error_.guard([&] { claimed = worker.try_claim(); });
      if (!claimed) continue;
      const std::span<Worker* const> others = workers.subspan(1);
      const std::int64_t passed = std::min(wanted - 1, std::ssize(others)) / 2;
      const auto branch = [&](int /*number*/) { share(others.first(passed), passed); };
      worker.post(branch, 0);
      share(others.subspan(passed), wanted - 1 - passed);
      worker.revoke();
      worker.release();
      return;
    }
    drain();
  }

  void rethrow() const { error_.rethrow(); }

 private:
  std::int64_t count_;
  FunctionRef<void(std::int64_t)> task_;
  std::atomic<std::int64_t> next_ = 0;
  FirstError error_;
};

void run_timed(const Team& team, std::int64_t count, FunctionRef<void(std::int64_t)> task) {
  using Clock = TaskClock::Clock;
  const Clock::time_point start = Clock::now();
  std::vector<Seconds> durations(count);
  TaskClock* const clock = std::exchange(TaskClock::current, nullptr);
  FirstError error;
  error.guard([&] {
    team.parallel_for(count, [&](std::int64_t index) {
      const Clock::time_point begun = Clock::now();
      task(index);
      durations[index] = Clock::now() - begun;
    });
  });
  TaskClock::current = clock;
  error.rethrow();
  clock->add_loop(start, std::move(durations));
}

/// Whether this thread is running a task of `run_together`.
thread_local bool in_launch = false;

void claim(Worker& worker, const WaitLimit& limit) {
  if (!in_launch) return worker.claim(limit);
  // Waiting would be in vain, since the enclosing launch keeps its workers until this one ends.
  if (!worker.try_claim()) {
    fail(
        "a pmap or shard_sum was called from a data source or a kernel that runs on busy devices. Use jit or "
        "vmap there.");
  }
}

/// Gives the time-out, if there was one.
std::exception_ptr await_all(std::span<Worker* const> workers, const WaitLimit& limit) {
  try {
    for (Worker* worker : workers) worker->await(limit);
    return nullptr;
  } catch (const DeadlineExceeded& error) {
    // A thread cannot be interrupted, so the exception is held up until the late task returns, if it ever
    // does.
    std::fprintf(stderr, "shoal: %s The call fails as soon as that part returns.\n", error.what());
    return std::current_exception();
  }
}

}  // namespace

int Team::width() const {
  constexpr int kAnyNumber = 4096;
  return TaskClock::current != nullptr && TaskClock::current->is_finest() ? kAnyNumber : size();
}

void Team::parallel_for(std::int64_t count, FunctionRef<void(std::int64_t)> task) const {
  if (count > 1 && TaskClock::current != nullptr) return run_timed(*this, count, task);
  if (count <= 1 || (helpers_.empty() && !WorkStealingGroup::is_member())) {
    for (std::int64_t index = 0; index < count; ++index) task(index);
    return;
  }
  SharedLoop loop(count, task);
  const auto with_helpers = [&] { loop.share(helpers_, count - 1); };
  WorkStealingGroup::is_member() ? WorkStealingGroup::invite([&] { loop.drain(); }, with_helpers)
                                 : with_helpers();
  loop.rethrow();
}

void run_together(std::span<Worker* const> workers, const WaitLimit& limit, FunctionRef<void(int)> task,
                  FunctionRef<void(int)> release_others) {
  // Claiming in one global order, before any task starts, keeps overlapping launches from deadlocking.
  std::vector<Worker*> ordered(workers.begin(), workers.end());
  std::ranges::sort(ordered);
  FirstError error;
  std::size_t claimed = 0;
  error.guard([&] {
    for (; claimed < ordered.size(); ++claimed) claim(*ordered[claimed], limit);
  });
  std::optional<Worker::Job> job;
  const auto guarded = [&](int number) {
    // The tasks start each other as a binary tree.
    for (const int child : {2 * number + 1, 2 * number + 2}) {
      if (job && child <= std::ssize(workers)) workers[child - 1]->post(*job, child);
    }
    // Users' code runs here too, and has to round alike whichever thread it lands on.
    const FlushDenormals flush;
    const bool outer = std::exchange(in_launch, true);
    try {
      task(number);
    } catch (...) {
      error.keep_current();
      error.guard([&] { release_others(number); });
    }
    in_launch = outer;
  };
  std::exception_ptr time_out;
  if (!error.failed()) {
    job = guarded;
    guarded(0);
    error.guard([&] { time_out = await_all(workers, limit); });
  }
  // A worker that has yet to get its task looks like one that is done, so its parent is waited for first.
  for (Worker* worker : job ? workers : std::span<Worker* const>(ordered).first(claimed)) worker->release();
  error.rethrow();
  if (time_out) std::rethrow_exception(time_out);
}

}  // namespace shoal::detail
