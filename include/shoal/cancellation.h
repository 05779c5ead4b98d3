#pragma once

#include <atomic>
#include <chrono>
#include <memory>

namespace shoal {

/// A flag that ends waits and running programs with `Cancelled`. Copies share the flag.
class CancellationToken {
 public:
  /// Safe from any thread and from a signal handler.
  void cancel() const noexcept { flag_->store(true); }
  [[nodiscard]] bool cancelled() const noexcept { return flag_->load(std::memory_order_relaxed); }

 private:
  std::shared_ptr<std::atomic<bool>> flag_ = std::make_shared<std::atomic<bool>>(false);
};

/// Bounds each wait of a call for another device.
struct WaitLimit {
  std::chrono::duration<double> timeout = std::chrono::minutes(30);
  CancellationToken cancellation{};
};

}  // namespace shoal
