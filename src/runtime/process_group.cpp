#include "runtime/process_group.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <mutex>
#include <utility>

#include "base/numeric.h"
#include "shoal/processes.h"

namespace shoal {
namespace detail {
namespace {

struct Current {
  std::mutex mutex;
  std::shared_ptr<ProcessGroup> group;
};

Current& current() {
  // Never destroyed: the job takes its group away during exit.
  static Current& instance = *std::make_unique<Current>().release();
  return instance;
}

std::atomic<std::int64_t> bytes_sent = 0;
std::atomic<std::int64_t> messages_sent = 0;
std::atomic<double> seconds_waited = 0;

void collect_subtrees(TermRange node, TermRange run, std::vector<TermRange>& found) {
  if (std::max(node.begin, run.begin) >= std::min(node.end, run.end)) return;
  if (run.begin <= node.begin && node.end <= run.end) return found.push_back(node);
  const std::int64_t middle = node.begin + pairwise_left_count(node.end - node.begin);
  collect_subtrees({node.begin, middle}, run, found);
  collect_subtrees({middle, node.end}, run, found);
}

}  // namespace

std::vector<TermRange> subtrees_within(TermRange run, std::int64_t terms) {
  std::vector<TermRange> found;
  collect_subtrees({0, terms}, run, found);
  return found;
}

std::shared_ptr<ProcessGroup> current_group() {
  const std::lock_guard lock(current().mutex);
  return current().group;
}

void set_current_group(std::shared_ptr<ProcessGroup> group) {
  const std::lock_guard lock(current().mutex);
  current().group.swap(group);
}

std::shared_ptr<ProcessGroup> group_of_several() {
  std::shared_ptr<ProcessGroup> group = current_group();
  return group && group->size() > 1 ? group : nullptr;
}

void abandon_for_current_exception(ProcessGroup& group) {
  try {
    throw;
  } catch (const std::exception& error) {
    group.abandon(error.what());
  } catch (...) {
    group.abandon("it threw an exception of an unknown type");
  }
}

void count_bytes_sent(std::size_t bytes) { bytes_sent += static_cast<std::int64_t>(bytes); }

void count_message_sent() { ++messages_sent; }

void count_wait(std::chrono::steady_clock::time_point since) {
  seconds_waited += std::chrono::duration<double>(std::chrono::steady_clock::now() - since).count();
}

}  // namespace detail

int process_index() {
  const auto group = detail::current_group();
  return group ? group->index() : 0;
}

int process_count() {
  const auto group = detail::current_group();
  return group ? group->size() : 1;
}

TrafficCounters traffic_counters() {
  return {detail::bytes_sent, detail::seconds_waited, detail::messages_sent};
}

}  // namespace shoal
