#include "base/task_clock.h"

#include <algorithm>
#include <cstddef>
#include <map>
#include <numeric>

#include "base/function_ref.h"

namespace shoal::detail {
namespace {

/// `runs` are cut alike.
TaskTimes medians_of(const std::vector<const TaskTimes*>& runs) {
  std::vector<Seconds> times(runs.size());
  const auto median = [&](FunctionRef<Seconds(const TaskTimes*)> time) {
    std::ranges::transform(runs, times.begin(), time);
    std::ranges::sort(times);
    return times[times.size() / 2];
  };
  TaskTimes medians{median([](const TaskTimes* run) { return run->serial; }), runs.front()->loops};
  for (std::size_t loop = 0; loop < medians.loops.size(); ++loop) {
    for (std::size_t task = 0; task < medians.loops[loop].size(); ++task)
      medians.loops[loop][task] = median([&](const TaskTimes* run) { return run->loops[loop][task]; });
  }
  return medians;
}

}  // namespace

Seconds TaskTimes::work() const {
  Seconds sum = serial;
  for (const std::vector<Seconds>& tasks : loops) sum = std::reduce(tasks.begin(), tasks.end(), sum);
  return sum;
}

Seconds TaskTimes::span() const {
  Seconds sum = serial;
  for (const std::vector<Seconds>& tasks : loops) sum += std::ranges::max(tasks);
  return sum;
}

Seconds typical_span(std::span<const TaskTimes> runs) {
  // By the number of tasks in each loop.
  std::map<std::vector<std::size_t>, std::vector<const TaskTimes*>> alike;
  for (const TaskTimes& run : runs) {
    std::vector<std::size_t> cut;
    for (const std::vector<Seconds>& tasks : run.loops) cut.push_back(tasks.size());
    alike[cut].push_back(&run);
  }
  Seconds longest{};
  for (const auto& [cut, group] : alike) longest = std::max(longest, medians_of(group).span());
  return longest;
}

}  // namespace shoal::detail
