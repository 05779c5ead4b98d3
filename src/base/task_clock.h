#pragma once

#include <chrono>
#include <span>
#include <utility>
#include <vector>

#include "shoal/cancellation.h"

namespace shoal::detail {

/// How long the tasks of one run of a kernel took.
struct TaskTimes {
  /// Outside its parallel loops.
  Seconds serial{};
  /// By loop and by task.
  std::vector<std::vector<Seconds>> loops{};

  /// The sum over all threads.
  [[nodiscard]] Seconds work() const;
  /// The longest chain: what is serial, and the longest task of each loop.
  [[nodiscard]] Seconds span() const;
};

/// The span of a kernel in which each task takes its median time over `runs`. The system interrupts some task
/// of nearly every run, and that one would pass for the longest. Runs that were cut differently are not
/// mixed, and the longest of their spans counts.
Seconds typical_span(std::span<const TaskTimes> runs);

/// Times one run of a kernel for a profile. While it lives, the parallel loops of this thread time their
/// tasks and report here.
class TaskClock {
 public:
  using Clock = std::chrono::steady_clock;

  /// With `finest`, the kernel is to cut its loops as it would for any number of threads.
  explicit TaskClock(bool finest) : finest_(finest), outer_(std::exchange(current, this)) {}
  TaskClock(const TaskClock&) = delete;
  TaskClock& operator=(const TaskClock&) = delete;
  ~TaskClock() { current = outer_; }

  [[nodiscard]] bool is_finest() const { return finest_; }
  [[nodiscard]] Clock::time_point start() const { return start_; }

  /// For a loop that ends now.
  void add_loop(Clock::time_point begun, std::vector<Seconds> tasks) {
    loops_.push_back(std::move(tasks));
    in_loops_ += Clock::now() - begun;
  }
  [[nodiscard]] TaskTimes until(Clock::time_point end) const { return {end - start_ - in_loops_, loops_}; }

  /// Null unless a kernel is being profiled on this thread.
  static inline thread_local TaskClock* current = nullptr;

 private:
  bool finest_;
  TaskClock* outer_;
  std::vector<std::vector<Seconds>> loops_;
  Seconds in_loops_{};
  Clock::time_point start_ = Clock::now();
};

}  // namespace shoal::detail
