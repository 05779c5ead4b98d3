#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <string>
#include <thread>
#include <utility>

#include "base/function_ref.h"
#include "base/signal.h"
#include "base/topology.h"

namespace shoal::detail {

/// A thread that runs one job at a time for whoever has claimed it: claim, post, then release. The thread
/// starts at the first claim, so devices that are never used cost nothing.
class alignas(64) Worker {
 public:
  /// A job gets the number that it was posted with, and must not throw.
  using Job = FunctionRef<void(int)>;

  /// `owner` names the device in errors. The thread is pinned to `cpus`, if there are any.
  explicit Worker(std::string owner, CpuSet cpus = {}) : owner_(std::move(owner)), cpus_(std::move(cpus)) {}
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker();

  bool try_claim();
  void claim(const WaitLimit& limit);
  void post(Job job, int number);
  /// Takes the job back if it has not begun.
  void revoke();
  /// Waits within `limit` for a posted job to end. The job goes on if this throws.
  void await(const WaitLimit& limit);
  /// Waits for a posted job to end, and gives up the claim.
  void release();

 private:
  enum class State : std::uint8_t { idle, claimed, posted, running, stopped };

  void serve();
  void enter(State state);

  std::atomic<State> state_ = State::idle;
  int number_ = 0;
  std::optional<Job> job_;
  Signal changed_;
  std::string owner_;
  CpuSet cpus_;
  std::thread thread_;
};

}  // namespace shoal::detail
