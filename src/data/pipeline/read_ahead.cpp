// The one place where a dataset has threads: prefetch, parallel map and parallel interleave.

#include <chrono>
#include <deque>
#include <thread>
#include <utility>
#include <vector>

#include "base/topology.h"
#include "base/waiting.h"
#include "data/pipeline/cursor.h"

namespace shoal::detail {
namespace {

using data::Element;

/// Threads take turns to pull from the input. Each reserves its place in the buffer as it pulls, which keeps
/// the order, and then applies the function while others pull.
class AheadBuffer {
 public:
  AheadBuffer(CursorPointer input, std::int64_t capacity, std::function<Element(const Element&)> function)
      : input_(std::move(input)), capacity_(capacity), function_(std::move(function)) {}

  /// Ends `serve` on all threads. Returns whether they have left the input and the function within
  /// `patience`.
  bool stop(std::chrono::milliseconds patience) {
    limit_.cancellation.cancel();
    std::unique_lock lock(mutex_);
    may_pull_.notify_all();
    return progressed_.wait_for(lock, patience, [&] { return busy_ == 0; });
  }

  std::optional<Element> next(const WaitLimit& limit) {
    std::unique_lock lock(mutex_);
    asked_ = true;
    if (capacity_ == 0) may_pull_.notify_one();
    wait_until(progressed_, lock, limit, "the next element of a dataset",
               [&] { return buffer_.empty() ? ended_ : buffer_.front().ready; });
    if (buffer_.empty()) return std::nullopt;
    Outcome outcome = std::move(buffer_.front().outcome);
    buffer_.pop_front();
    asked_ = false;
    if (capacity_ > 0) may_pull_.notify_one();
    lock.unlock();
    return std::move(outcome).unwrap();
  }

  void archive(Archive& archive) {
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

  void serve() {
    std::unique_lock lock(mutex_);
    for (;;) {
      may_pull_.wait(lock, [&] {
        return limit_.cancellation.cancelled() ||
               (!ended_ && !paused_ && !pulling_ &&
                (std::ssize(buffer_) < capacity_ || (asked_ && buffer_.empty())));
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

 private:
  struct Place {
    Outcome outcome{};
    bool ready = false;
  };

  /// Keeps the threads from starting on more elements. It lives under the lock.
  struct Pause {
    explicit Pause(AheadBuffer& paused) : owner(paused) { owner.paused_ = true; }
    Pause(const Pause&) = delete;
    Pause& operator=(const Pause&) = delete;
    ~Pause() {
      owner.paused_ = false;
      owner.may_pull_.notify_all();
    }
    AheadBuffer& owner;
  };

  /// Any exception is the element's outcome: this thread's own limit ends only with the cursor.
  static Outcome attempt(FunctionRef<std::optional<Element>()> produce) {
    try {
      return {produce()};
    } catch (...) {
      return {std::nullopt, std::current_exception()};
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
  std::function<Element(const Element&)> function_;
  WaitLimit limit_ = until_cancelled({});

  std::mutex mutex_;
  std::condition_variable may_pull_, progressed_;
  std::deque<Place> buffer_;
  /// Threads that hold an element which is not in the buffer yet.
  int busy_ = 0;
  /// Whether the reader has asked for an element that it has not got yet.
  bool asked_ = false;
  bool pulling_ = false, paused_ = false, ended_ = false;
};

/// Owns the threads. Each shares the buffer, and with it the input, so one that is left behind can finish.
class ReadAhead final : public Cursor {
 public:
  ReadAhead(std::shared_ptr<AheadBuffer> buffer, bool detachable, int threads)
      : buffer_(std::move(buffer)), detachable_(detachable), thread_count_(threads) {}

  ~ReadAhead() override {
    constexpr std::chrono::milliseconds kPatience{250};
    const bool joins = buffer_->stop(kPatience) || !detachable_;
    for (std::thread& thread : threads_) joins ? thread.join() : thread.detach();
  }

  std::optional<Element> next(const WaitLimit& limit) override {
    check_cancelled(limit);
    // Not before, since a position may be restored first.
    while (std::ssize(threads_) < thread_count_)
      threads_.emplace_back([buffer = buffer_] {
        detail::unpin_this_thread();
        buffer->serve();
      });
    return buffer_->next(limit);
  }
  void archive(Archive& archive) override { buffer_->archive(archive); }

 private:
  std::shared_ptr<AheadBuffer> buffer_;
  bool detachable_;
  int thread_count_;
  std::vector<std::thread> threads_;
};

}  // namespace

CursorPointer read_ahead(CursorPointer input, std::int64_t capacity, bool detachable, int threads,
                         std::function<Element(const Element&)> function) {
  return std::make_unique<ReadAhead>(
      std::make_shared<AheadBuffer>(std::move(input), capacity, std::move(function)), detachable, threads);
}

}  // namespace shoal::detail
