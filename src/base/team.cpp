#include "base/team.h"

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <exception>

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
      if (!failed_.exchange(true)) error_ = std::current_exception();
    }
  }
  [[nodiscard]] bool failed() const { return failed_.load(std::memory_order_relaxed); }
  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  std::atomic<bool> failed_ = false;
  std::exception_ptr error_;
};

/// Runs `job` here and on up to `wanted` idle workers. The call stack remembers who was claimed.
void share(std::span<Worker* const> workers, std::int64_t wanted, Worker::Job job, FirstError& error) {
  for (; wanted > 0 && !workers.empty(); workers = workers.subspan(1)) {
    Worker& worker = *workers.front();
    bool claimed = false;
    error.guard([&] { claimed = worker.try_claim(); });
    if (!claimed) continue;
    worker.post(job, 0);
    share(workers.subspan(1), wanted - 1, job, error);
    worker.revoke();
    worker.release();
    return;
  }
  job(0);
}

}  // namespace

void Team::parallel_for(std::int64_t count, FunctionRef<void(std::int64_t)> task) const {
  if (count <= 1 || helpers_.empty()) {
    for (std::int64_t index = 0; index < count; ++index) task(index);
    return;
  }
  std::atomic<std::int64_t> next = 0;
  FirstError error;
  const auto drain = [&](int /*number*/) {
    error.guard([&] {
      for (std::int64_t index = next++; index < count && !error.failed(); index = next++) task(index);
    });
  };
  share(helpers_, count - 1, drain, error);
  error.rethrow();
}

void run_together(std::span<Worker* const> workers, const WaitLimit& limit, FunctionRef<void(int)> task) {
  // Claiming in one global order, before any task starts, keeps overlapping launches from deadlocking.
  std::vector<Worker*> ordered(workers.begin(), workers.end());
  std::ranges::sort(ordered);
  FirstError error;
  std::size_t claimed = 0;
  error.guard([&] {
    for (; claimed < ordered.size(); ++claimed) ordered[claimed]->claim(limit);
  });
  const auto guarded = [&](int number) { error.guard([&] { task(number); }); };
  if (!error.failed()) {
    for (std::size_t i = 0; i < workers.size(); ++i) workers[i]->post(guarded, static_cast<int>(i) + 1);
    guarded(0);
  }
  for (std::size_t i = 0; i < claimed; ++i) ordered[i]->release();
  error.rethrow();
}

}  // namespace shoal::detail
