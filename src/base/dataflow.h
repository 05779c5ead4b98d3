#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <vector>

#include "base/function_ref.h"
#include "shoal/cancellation.h"

namespace shoal::detail {

/// Jobs that run as soon as those before them are done, by counting dependencies. Threads may share one.
class Dataflow {
 public:
  using Job = std::size_t;
  using Lane = std::size_t;
  /// For jobs that take less time than handing them to another thread.
  static constexpr Lane kInstant = 0;
  /// For jobs that wait, so that each needs a thread.
  static constexpr Lane kBlocking = 1;

  /// A lane in which `width` jobs of a run go at once.
  Lane add_lane(int width);
  /// With `awaited`, the job also waits to be released. That is what errors call the wait.
  Job add_job(Lane lane, const std::vector<Job>& before, std::string awaited = "");

  /// Safe on any thread, once per job, and also after the run.
  using Release = std::function<void(Job)>;

  /// The caller takes part. The first exception, or the end of `limit`, cancels the limit that `work` is
  /// given, and is thrown once no job runs.
  void run(const WaitLimit& limit, FunctionRef<void(Job, const WaitLimit&)> work,
           const std::function<void(const Release&)>& on_start = {}) const;

 private:
  class Run;

  struct Entry {
    Lane lane;
    std::size_t dependencies;
    std::string awaited;
    std::vector<Job> successors{};
  };

  std::vector<Entry> jobs_;
  std::vector<int> widths_{0, 0};
};

}  // namespace shoal::detail
