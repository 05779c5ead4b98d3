#pragma once

#include <atomic>
#include <chrono>
#include <memory>

namespace shoal {

using Seconds = std::chrono::duration<double>;

/// A flag that ends waits and running programs with `Cancelled`. Copies share the flag.
class CancellationToken {
 public:
  /// Safe from any thread and from a signal handler.
  void cancel() const noexcept { flag_->store(true); }
  [[nodiscard]] bool cancelled() const noexcept { return flag_->load(std::memory_order_relaxed); }
  /// Lets later calls run again. Use it once those that it cancelled have returned.
  void reset() const noexcept { flag_->store(false); }

 private:
  std::shared_ptr<std::atomic<bool>> flag_ = std::make_shared<std::atomic<bool>>(false);
};

/// Bounds each wait of a call: for a device, a process, a queue or a server.
struct WaitLimit {
  Seconds timeout = std::chrono::minutes(30);
  CancellationToken cancellation{};
};

}  // namespace shoal
