#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <string>

#include "base/function_ref.h"
#include "shoal/cancellation.h"

namespace shoal::detail {

/// Lets threads wait for a condition on sequentially consistent atomics. A waiter spins first, since a
/// wake-up costs more than most waits last, and then sleeps, since there may be more threads than cores.
class Signal {
 public:
  /// Call it after every change that may make a waiter's condition true.
  void notify();

  /// Throws DeadlineExceeded or Cancelled, with `waiting_for()` in the message, when `limit` ends the wait.
  void wait(FunctionRef<bool()> ready, const WaitLimit& limit, FunctionRef<std::string()> waiting_for);

  /// Only for waits that cannot hang: an idle worker's, and those for work whose own waits have limits.
  void wait(FunctionRef<bool()> ready);

 private:
  std::atomic<int> sleepers_ = 0;
  std::mutex mutex_;
  std::condition_variable woken_;
};

/// Tells waiters that a worker thread has started. Once these outnumber the cores, they spin far less.
void count_worker_thread();

}  // namespace shoal::detail
