// The one place where a dataset has threads: prefetch, parallel map and parallel interleave.

#include <deque>
#include <thread>
#include <utility>
#include <vector>

#include "base/waiting.h"
#include "data/pipeline/cursor.h"

namespace shoal::detail {
namespace {

using data::Element;

/// Threads take turns to pull from the input. Each reserves its place in the buffer as it pulls, which keeps
/// the order, and then applies the function while others pull.
class ReadAhead final : public Cursor {
 public:
  ReadAhead(CursorPointer input, std::int64_t capacity, int threads,
            std::function<Element(const Element&)> function)
      : input_(std::move(input)),
        capacity_(capacity),
        thread_count_(threads),
        function_(std::move(function)) {}

  ~ReadAhead() override {
    limit_.cancellation.cancel();
    {
      const std::lock_guard lock(mutex_);
      may_pull_.notify_all();
    }
    for (std::thread& thread : threads_) thread.join();
  }

  std::optional<Element> next(const WaitLimit& limit) override {
    check_cancelled(limit);
    // Not before, since a position may be restored first.
    while (std::ssize(threads_) < thread_count_) threads_.emplace_back([this] { serve(); });
    std::unique_lock lock(mutex_);
    wait_until(progressed_, lock, limit, "the next element of a dataset",
               [&] { return buffer_.empty() ? ended_ : buffer_.front().ready; });
    if (buffer_.empty()) return std::nullopt;
    Outcome outcome = std::move(buffer_.front().outcome);
    buffer_.pop_front();
    may_pull_.notify_one();
    lock.unlock();
    return std::move(outcome).unwrap();
  }

  void archive(Archive& archive) override {
    std::unique_lock lock(mutex_);
    const Pause pause(*this);
    wait_until(progressed_, lock, archive.limit(), "a dataset's threads to finish their elements",
               [&] { return busy_ == 0; });
    std::vector<Outcome> outcomes;
    for (const Place& place : buffer_) outcomes.push_back(place.outcome);
    archive.list(outcomes);
    if (archive.reading()) {
      for (Outcome& outcome : outcomes) buffer_.push_back({std::move(outcome), true});
    }
    input_->archive(archive);
  }

 private:
  struct Place {
    Outcome outcome{};
    bool ready = false;
  };

  /// Keeps the threads from starting on more elements. It lives under the lock.
  struct Pause {
    explicit Pause(ReadAhead& paused) : owner(paused) { owner.paused_ = true; }
    Pause(const Pause&) = delete;
    Pause& operator=(const Pause&) = delete;
    ~Pause() {
      owner.paused_ = false;
      owner.may_pull_.notify_all();
    }
    ReadAhead& owner;
  };

  /// Any exception is the element's outcome: this thread's own limit ends only with the cursor.
  static Outcome attempt(FunctionRef<std::optional<Element>()> produce) {
    try {
      return {produce()};
    } catch (...) {
      return {std::nullopt, std::current_exception()};
    }
  }

  void serve() {
    std::unique_lock lock(mutex_);
    for (;;) {
      may_pull_.wait(lock, [&] {
        return limit_.cancellation.cancelled() ||
               (!ended_ && !paused_ && !pulling_ && std::ssize(buffer_) < capacity_);
      });
      if (limit_.cancellation.cancelled()) return;
      pulling_ = true;
      ++busy_;
      lock.unlock();
      Outcome outcome = attempt([&] { return input_->next(limit_); });
      lock.lock();
      pulling_ = false;
      ended_ = outcome.ended();
      if (!ended_) finish(buffer_.emplace_back(), std::move(outcome), lock);
      --busy_;
      progressed_.notify_all();
    }
  }

  /// A deque leaves `place` where it is while its ends change.
  void finish(Place& place, Outcome outcome, std::unique_lock<std::mutex>& lock) {
    if (function_ && outcome.element) {
      may_pull_.notify_one();
      lock.unlock();
      outcome = attempt([&] { return function_(*outcome.element); });
      lock.lock();
    }
    place = {std::move(outcome), true};
  }

  CursorPointer input_;
  std::int64_t capacity_;
  int thread_count_;
  std::function<Element(const Element&)> function_;
  WaitLimit limit_ = until_cancelled({});
  std::vector<std::thread> threads_;

  std::mutex mutex_;
  std::condition_variable may_pull_, progressed_;
  std::deque<Place> buffer_;
  /// Threads that hold an element which is not in the buffer yet.
  int busy_ = 0;
  bool pulling_ = false, paused_ = false, ended_ = false;
};

}  // namespace

CursorPointer read_ahead(CursorPointer input, std::int64_t capacity, int threads,
                         std::function<Element(const Element&)> function) {
  return std::make_unique<ReadAhead>(std::move(input), capacity, threads, std::move(function));
}

}  // namespace shoal::detail
