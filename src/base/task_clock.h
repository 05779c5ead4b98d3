#pragma once

#include <chrono>
#include <utility>

#include "shoal/cancellation.h"

namespace shoal::detail {

/// Measures the work and the span of one kernel for a profile. While it lives, the parallel loops of this
/// thread time their tasks and report here.
class TaskClock {
 public:
  using Clock = std::chrono::steady_clock;

  struct Times {
    /// The sum over all threads.
    Seconds work{};
    /// The longest chain: what is serial, and the longest task of each loop.
    Seconds span{};
  };

  /// With `finest`, the kernel is to cut its loops as it would for any number of threads.
  explicit TaskClock(bool finest) : finest_(finest), outer_(std::exchange(current, this)) {}
  TaskClock(const TaskClock&) = delete;
  TaskClock& operator=(const TaskClock&) = delete;
  ~TaskClock() { current = outer_; }

  [[nodiscard]] bool is_finest() const { return finest_; }
  [[nodiscard]] Clock::time_point start() const { return start_; }

  void add_loop(Seconds elapsed, Times tasks) {
    beyond_elapsed_.work += tasks.work - elapsed;
    beyond_elapsed_.span += tasks.span - elapsed;
  }
  [[nodiscard]] Times until(Clock::time_point end) const {
    return {end - start_ + beyond_elapsed_.work, end - start_ + beyond_elapsed_.span};
  }

  /// Null unless a kernel is being profiled on this thread.
  static inline thread_local TaskClock* current = nullptr;

 private:
  bool finest_;
  TaskClock* outer_;
  Times beyond_elapsed_;
  Clock::time_point start_ = Clock::now();
};

}  // namespace shoal::detail
