#include "serve/replica_pool.h"

#include <utility>

#include "base/waiting.h"
#include "serve/generation_calls.h"
#include "shoal/session.h"

namespace shoal::detail {
namespace {

constexpr std::chrono::milliseconds kRetryDelay{500};

HttpResponse no_replica() {
  return HttpResponse::error(HttpStatus::unavailable,
                             "no replica of the model is running. Try again shortly.");
}

}  // namespace

void PendingCall::answer(HttpResponse response) {
  if (respond) (response.continues ? respond : std::exchange(respond, nullptr))(std::move(response));
}

HttpResponse answer_to_current_error() {
  try {
    throw;
  } catch (const UnknownModel& error) {
    return HttpResponse::error(HttpStatus::not_found, error.what());
  } catch (const InvalidArgument& error) {
    return HttpResponse::error(HttpStatus::bad_request, error.what());
  } catch (const DeadlineExceeded& error) {
    return HttpResponse::error(HttpStatus::timed_out, error.what());
  } catch (const std::exception& error) {
    return HttpResponse::error(HttpStatus::failed, error.what());
  }
}

ReplicaPool::ReplicaPool(std::vector<Recipe> recipes, std::size_t capacity, Log log, const WaitLimit& limit)
    : recipes_(std::move(recipes)), capacity_(capacity), log_(std::move(log)) {
  try {
    for (const Recipe& recipe : recipes_) threads_.emplace_back([&] { keep(recipe); });
    std::unique_lock lock(mutex_);
    wait_until(has_news_, lock, limit, "the replicas to start",
               [&] { return error_ || tried_ == recipes_.size(); });
    if (error_ || ready_ == 0) std::rethrow_exception(error_ ? error_ : loss_);
  } catch (...) {
    close();
    throw;
  }
}

void ReplicaPool::close() {
  const std::lock_guard lock(mutex_);
  closed_.cancel();
  has_work_.notify_all();
  has_news_.notify_all();
}

void ReplicaPool::submit(PendingCall call) {
  const std::lock_guard lock(mutex_);
  if (ready_ == 0) {
    call.answer(no_replica());
  } else if (calls_.size() >= capacity_) {
    call.answer(HttpResponse::error(
        HttpStatus::unavailable,
        fmt::format("the server is overloaded: {} requests are waiting. Try again shortly.", capacity_)));
  } else {
    calls_.push_back(std::move(call));
    has_work_.notify_one();
  }
}

void ReplicaPool::drop_abandoned() {
  const std::lock_guard lock(mutex_);
  std::erase_if(calls_, [](const PendingCall& call) { return call.abandoned.cancelled(); });
}

std::size_t ReplicaPool::waiting() const {
  const std::lock_guard lock(mutex_);
  return calls_.size();
}

std::size_t ReplicaPool::ready() const {
  const std::lock_guard lock(mutex_);
  return ready_;
}

void ReplicaPool::keep(const Recipe& recipe) {
  for (bool is_first = true; !closed_.cancelled(); is_first = false) {
    bool was_ready = false;
    std::unique_lock lock(mutex_, std::defer_lock);
    try {
      const Serve serve = recipe.make(closed_);
      lock.lock();
      was_ready = true;
      ++ready_;
      tried_ += is_first ? 1 : 0;
      lock.unlock();
      has_news_.notify_all();
      if (!is_first) log_(fmt::format("The replica on {} is back.", recipe.site));
      return work(serve);
    } catch (const std::exception& error) {
      const bool is_lost = dynamic_cast<const TaskLost*>(&error) != nullptr;
      if (is_lost && (was_ready || is_first))
        log_(fmt::format("warning: the replica on {} is lost: {}", recipe.site, error.what()));
      lock.lock();
      if (is_first && !was_ready) {
        (is_lost ? loss_ : error_) = std::current_exception();
        ++tried_;
      }
    }
    if (was_ready && --ready_ == 0) {
      for (PendingCall& call : std::exchange(calls_, {})) call.answer(no_replica());
    }
    has_news_.notify_all();
    has_news_.wait_for(lock, kRetryDelay, [&] { return closed_.cancelled(); });
  }
}

void ReplicaPool::work(const Serve& serve) {
  while (true) {
    {
      std::unique_lock lock(mutex_);
      has_work_.wait(lock, [&] { return !calls_.empty() || closed_.cancelled(); });
      if (calls_.empty()) {
        --ready_;
        return;
      }
    }
    std::list<PendingCall> taken;
    try {
      serve([&] { return take_into(taken); });
    } catch (const TaskLost&) {
      std::erase_if(taken, [](const PendingCall& call) { return !call.respond; });
      const std::lock_guard lock(mutex_);
      calls_.insert(calls_.begin(), std::move_iterator(taken.begin()), std::move_iterator(taken.end()));
      has_work_.notify_all();
      throw;
    } catch (const std::exception&) {
      for (PendingCall& call : taken) call.answer(answer_to_current_error());
    }
  }
}

PendingCall* ReplicaPool::take_into(std::list<PendingCall>& taken) {
  // A replica that generates may take calls for as long as they come.
  std::erase_if(taken, [](const PendingCall& call) { return !call.respond; });
  const std::lock_guard lock(mutex_);
  while (!calls_.empty()) {
    PendingCall& call = taken.emplace_back(std::move(calls_.front()));
    calls_.pop_front();
    if (call.abandoned.cancelled()) {
      taken.pop_back();
      continue;
    }
    if (call.time_left().timeout.count() > 0) return &call;
    call.answer(HttpResponse::error(HttpStatus::unavailable,
                                    "the request waited too long for a replica. Try again shortly."));
  }
  return nullptr;
}

}  // namespace shoal::detail
