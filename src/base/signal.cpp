#include "base/signal.h"

#include <chrono>
#include <thread>

#include "base/fail.h"
#include "shoal/device.h"

namespace shoal::detail {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

/// A token is set from signal handlers, which cannot notify, so sleepers look at it this often.
constexpr auto kCancellationPoll = 10ms;

std::atomic<int> worker_threads = 0;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

bool spin_until(FunctionRef<bool()> ready) {
  const bool crowded = worker_threads.load(std::memory_order_relaxed) >= usable_cores();
  const int polls_between_yields = crowded ? 1 : 128;
  if (ready()) return true;
  const auto deadline = Clock::now() + (crowded ? 20us : 1000us);
  while (Clock::now() < deadline) {
    for (int poll = 0; poll < polls_between_yields; ++poll) {
      relax();
      if (ready()) return true;
    }
    std::this_thread::yield();
  }
  return false;
}

class Sleeper {
 public:
  explicit Sleeper(std::atomic<int>& count) : count_(count) { ++count_; }
  Sleeper(const Sleeper&) = delete;
  Sleeper& operator=(const Sleeper&) = delete;
  ~Sleeper() { --count_; }

 private:
  std::atomic<int>& count_;
};

}  // namespace

void count_worker_thread() { ++worker_threads; }

void Signal::notify() {
  if (sleepers_ == 0) return;
  // Taking the lock waits out a sleeper that is between its last look at the condition and its sleep.
  const std::lock_guard lock(mutex_);
  woken_.notify_all();
}

void Signal::wait(FunctionRef<bool()> ready, const WaitLimit& limit, FunctionRef<std::string()> waiting_for) {
  if (spin_until(ready)) return;
  const auto start = Clock::now();
  const Sleeper sleeper(sleepers_);
  std::unique_lock lock(mutex_);
  while (!woken_.wait_for(lock, kCancellationPoll, ready)) {
    if (limit.cancellation.cancelled()) fail<Cancelled>("cancelled while waiting for {}.", waiting_for());
    if (Clock::now() - start >= limit.timeout) {
      fail<DeadlineExceeded>("waited {:g} s for {}. If it is only slow, raise the time-out.",
                             limit.timeout.count(), waiting_for());
    }
  }
}

void Signal::wait(FunctionRef<bool()> ready) {
  if (spin_until(ready)) return;
  const Sleeper sleeper(sleepers_);
  std::unique_lock lock(mutex_);
  woken_.wait(lock, ready);
}

}  // namespace shoal::detail
