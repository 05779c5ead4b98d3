#pragma once

#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <deque>
#include <exception>
#include <functional>
#include <list>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "serve/http.h"
#include "shoal/cancellation.h"
#include "shoal/run.h"

namespace shoal::detail {

/// A request on its way to a replica, which also parses it: that keeps the server's thread free.
struct PendingCall {
  std::string path, body;
  Respond respond;
  std::chrono::time_point<std::chrono::steady_clock, std::chrono::duration<double>> deadline;
  /// Cancelled once its client has gone, and nobody waits for the answer.
  CancellationToken abandoned;

  [[nodiscard]] WaitLimit time_left() const { return {deadline - std::chrono::steady_clock::now()}; }
  /// Does nothing if it has its whole answer already.
  void answer(HttpResponse response);
};

/// The answer to the exception that is being handled.
HttpResponse answer_to_current_error();

/// A bounded queue of calls, and a thread for each replica that takes them. The calls of a replica that is
/// lost go to the others, while it is made anew.
class ReplicaPool {
 public:
  /// Gives the next call if one is waiting. It stays valid until it is answered and the next is asked for.
  using NextCall = std::function<PendingCall*()>;
  /// Answers one call or more. If it throws, those without an answer get the error, or another replica.
  using Serve = std::function<void(const NextCall& next)>;

  struct Recipe {
    /// For messages.
    std::string site;
    /// Called on the replica's thread. The token is cancelled when the pool ends.
    std::function<Serve(const CancellationToken&)> make;
  };

  /// Returns once each replica is ready or has failed. Throws unless one is ready and the others only lost.
  ReplicaPool(std::vector<Recipe> recipes, std::size_t capacity, Log log, const WaitLimit& limit);
  ReplicaPool(const ReplicaPool&) = delete;
  ReplicaPool& operator=(const ReplicaPool&) = delete;
  /// Answers the calls that it holds.
  ~ReplicaPool() { close(); }

  /// Never waits. A call that finds no room or no replica gets 503.
  void submit(PendingCall call);
  /// Frees the places of the waiting calls whose clients have gone.
  void drop_abandoned();
  [[nodiscard]] std::size_t waiting() const;
  [[nodiscard]] std::size_t ready() const;

 private:
  void close();
  void keep(const Recipe& recipe);
  /// Returns once the pool is closed and empty.
  void work(const Serve& serve);
  PendingCall* take_into(std::list<PendingCall>& taken);

  const std::vector<Recipe> recipes_;
  const std::size_t capacity_;
  const Log log_;
  const CancellationToken closed_;

  mutable std::mutex mutex_;
  std::condition_variable has_work_, has_news_;
  std::deque<PendingCall> calls_;
  std::size_t ready_ = 0, tried_ = 0;
  /// Of the start.
  std::exception_ptr error_, loss_;

  std::vector<std::jthread> threads_;
};

}  // namespace shoal::detail
