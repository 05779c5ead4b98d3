#include "base/worker.h"

#include <system_error>

#include "base/fail.h"

namespace shoal::detail {

Worker::~Worker() {
  if (!thread_.joinable()) return;
  enter(State::stopped);
  thread_.join();
}

bool Worker::try_claim() {
  State expected = State::idle;
  if (!state_.compare_exchange_strong(expected, State::claimed)) return false;
  if (thread_.joinable()) return true;
  try {
    thread_ = std::thread([this] { serve(); });
  } catch (const std::system_error& error) {
    enter(State::idle);
    fail<Error>("cannot start a thread for {}: {}. Use fewer devices or threads.", owner_, error.what());
  }
  count_worker_thread();
  return true;
}

void Worker::claim(const WaitLimit& limit) {
  while (!try_claim()) {
    changed_.wait([this] { return state_ == State::idle; }, limit,
                  [this] { return fmt::format("{} to finish its other work", owner_); });
  }
}

void Worker::post(Job job, int number) {
  job_ = job;
  number_ = number;
  enter(State::posted);
}

void Worker::revoke() {
  State expected = State::posted;
  state_.compare_exchange_strong(expected, State::claimed);
}

void Worker::await(const WaitLimit& limit) {
  changed_.wait([this] { return state_ == State::claimed; }, limit,
                [this] { return fmt::format("{} to finish its part", owner_); });
}

void Worker::release() {
  changed_.wait([this] { return state_ == State::claimed; });
  enter(State::idle);
}

void Worker::enter(State state) {
  state_ = state;
  changed_.notify();
}

void Worker::serve() {
  if (!cpus_.empty()) pin_this_thread(cpus_);
  while (state_ != State::stopped) {
    changed_.wait([this] {
      const State state = state_;
      return state == State::posted || state == State::stopped;
    });
    State expected = State::posted;
    if (!state_.compare_exchange_strong(expected, State::running)) continue;
    if (job_) (*job_)(number_);
    enter(State::claimed);
  }
}

}  // namespace shoal::detail
