#include "base/spare_threads.h"

#include <chrono>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>

#include "base/fail.h"
#include "base/topology.h"

namespace shoal::detail {
namespace {

constexpr std::chrono::seconds kLongestIdleTime{10};

struct SpareThreads {
  void serve() {
    std::unique_lock lock(mutex);
    while (posted.wait_for(lock, kLongestIdleTime, [this] { return !waiting.empty(); })) {
      std::function<void()> work = std::move(waiting.front());
      waiting.pop_front();
      --idle;
      lock.unlock();
      std::exchange(work, nullptr)();
      lock.lock();
      ++idle;
    }
    --idle;
  }

  std::mutex mutex;
  std::condition_variable posted;
  std::deque<std::function<void()>> waiting;
  std::size_t idle = 0;
};

}  // namespace

void run_on_spare_thread(std::function<void()> work) {
  // Never destroyed: its threads may outlive main.
  static SpareThreads& spare = *std::make_unique<SpareThreads>().release();
  {
    const std::lock_guard lock(spare.mutex);
    if (spare.idle == spare.waiting.size()) {
      try {
        std::thread([] {
          unpin_this_thread();
          spare.serve();
        }).detach();
      } catch (const std::system_error& error) {
        fail<Error>("cannot start a thread: {}. Run less at once.", error.what());
      }
      ++spare.idle;
    }
    spare.waiting.push_back(std::move(work));
  }
  spare.posted.notify_one();
}

}  // namespace shoal::detail
