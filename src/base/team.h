#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "base/function_ref.h"
#include "shoal/cancellation.h"

namespace shoal::detail {

class Worker;

/// The calling thread and the workers that may help it.
class Team {
 public:
  Team() = default;
  explicit Team(std::vector<Worker*> helpers) : helpers_(std::move(helpers)) {}

  /// With the caller.
  [[nodiscard]] int size() const { return static_cast<int>(helpers_.size()) + 1; }
  /// The threads that a kernel should cut its loops for. It is the size, except where a profile looks for the
  /// finest cut.
  [[nodiscard]] int width() const;
  /// No more than `count` of them.
  [[nodiscard]] Team first(int count) const {
    return Team({helpers_.begin(), helpers_.begin() + (count < size() ? count : size()) - 1});
  }

  /// Runs task(0) ... task(count - 1) in any order and rethrows the first exception. Helpers that are busy
  /// are left out, so it never waits for other work. For the same bits on any team, the order of every
  /// sum must depend on shapes alone. A cut that splits no sum may follow `width`.
  void parallel_for(std::int64_t count, FunctionRef<void(std::int64_t)> task) const;

 private:
  std::vector<Worker*> helpers_;
};

/// Runs task(0) on the calling thread and task(i + 1) on workers[i], all at the same time, so that they may
/// wait for each other. Waits within `limit` for busy workers. Rethrows the first exception of a task, and
/// only without one the time-out of the wait for their end: a task knows whom it waited for.
///
/// `release_others` runs in the handler of a task that threw, once its exception is kept, so that it may make
/// the tasks that wait for this one throw as well.
void run_together(
    std::span<Worker* const> workers, const WaitLimit& limit, FunctionRef<void(int)> task,
    FunctionRef<void(int)> release_others = [](int /*number*/) {});

}  // namespace shoal::detail
