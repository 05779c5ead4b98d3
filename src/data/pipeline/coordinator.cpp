#include "shoal/coordinator.h"

#include <algorithm>
#include <atomic>
#include <list>
#include <thread>
#include <utility>

#include "base/text.h"
#include "base/topology.h"
#include "base/waiting.h"
#include "data/pipeline/cursor.h"

namespace shoal::data {

struct Coordinator::State {
  struct Member {
    std::string name;
    std::thread thread{};
    bool running = true;
  };

  [[nodiscard]] std::string running_names() const {
    std::vector<std::string> names;
    for (const Member& member : members) {
      if (member.running) names.push_back(member.name);
    }
    return detail::join(names, std::identity());
  }

  const WaitLimit limit = detail::until_cancelled({});
  std::mutex mutex;
  std::condition_variable changed;
  std::list<Member> members;
  int running = 0;
  bool stopping = false;
  std::exception_ptr error;
  std::vector<std::function<void(const std::exception_ptr&)>> callbacks;
};

Coordinator::Coordinator() : state_(std::make_unique<State>()) {}

Coordinator::~Coordinator() {
  request_stop();
  std::unique_lock lock(state_->mutex);
  state_->changed.wait(lock, [&] { return state_->running == 0; });
  for (State::Member& member : state_->members) member.thread.join();
}

void Coordinator::spawn(std::string name, std::function<void(const WaitLimit&)> work) {
  const std::lock_guard lock(state_->mutex);
  // It joins the others only once its thread exists.
  std::list<State::Member> added;
  State::Member& member = added.emplace_back(State::Member{std::move(name)});
  member.thread = std::thread([this, &member, work = std::move(work)]() mutable {
    detail::unpin_this_thread();
    try {
      std::exchange(work, nullptr)(state_->limit);
    } catch (const OutOfRange&) {
      request_stop();
    } catch (const Cancelled&) {
      if (!should_stop()) request_stop(std::current_exception());
    } catch (...) {
      request_stop(std::current_exception());
    }
    const std::lock_guard ending(state_->mutex);
    member.running = false;
    --state_->running;
    state_->changed.notify_all();
  });
  state_->members.splice(state_->members.end(), added);
  ++state_->running;
}

void Coordinator::request_stop(std::exception_ptr error) {
  const std::lock_guard lock(state_->mutex);
  if (!state_->error) state_->error = std::move(error);
  state_->stopping = true;
  // The queues learn the cause first, so that their waiters see it rather than a cancellation.
  for (const auto& callback : std::exchange(state_->callbacks, {})) callback(state_->error);
  state_->limit.cancellation.cancel();
  state_->changed.notify_all();
}

bool Coordinator::should_stop() const {
  const std::lock_guard lock(state_->mutex);
  return state_->stopping;
}

void Coordinator::wait_for_stop(const WaitLimit& limit) const {
  std::unique_lock lock(state_->mutex);
  detail::wait_until(state_->changed, lock, limit, "a request to stop", [&] { return state_->stopping; });
}

void Coordinator::on_stop(std::function<void(const std::exception_ptr&)> callback) {
  const std::lock_guard lock(state_->mutex);
  state_->stopping ? callback(state_->error) : state_->callbacks.push_back(std::move(callback));
}

void Coordinator::join(const WaitLimit& limit) {
  std::unique_lock lock(state_->mutex);
  try {
    detail::wait_until(state_->changed, lock, limit, "threads to end", [&] { return state_->running == 0; });
  } catch (const DeadlineExceeded& late) {
    if (!state_->error) {
      detail::fail<DeadlineExceeded>("{} Still running: {}.{}", late.what(), state_->running_names(),
                                     state_->stopping ? "" : " No stop was requested.");
    }
  }
  if (state_->error) std::rethrow_exception(state_->error);
}

void QueueRunner::start(Coordinator& coordinator) const {
  detail::check_positive("QueueRunner", "the number of producers", std::ssize(producers));
  coordinator.on_stop([queue = queue](const std::exception_ptr& error) {
    error ? queue.abort(error) : queue.close_and_cancel();
  });
  const auto left = std::make_shared<std::atomic<std::size_t>>(producers.size());
  for (std::size_t i = 0; i < producers.size(); ++i) {
    const auto fill = [queue = queue, produce = producers[i], many = enqueue_many,
                       left](const WaitLimit& limit) {
      try {
        for (;;) many ? queue.enqueue_many(produce(limit), limit) : queue.enqueue(produce(limit), limit);
      } catch (const OutOfRange&) {
        if (--*left == 0) queue.close(limit);
      }
    };
    coordinator.spawn(fmt::format("producer {} of a QueueRunner", i),
                      [queue = queue, fill](const WaitLimit& limit) {
                        try {
                          fill(limit);
                        } catch (const Cancelled&) {
                          // Whoever closes the queue has enough, which is no failure.
                          if (!queue.is_closed()) throw;
                        }
                      });
  }
}

}  // namespace shoal::data
