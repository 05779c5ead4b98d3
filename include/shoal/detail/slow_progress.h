#pragma once

#include <chrono>
#include <functional>
#include <mutex>
#include <string>
#include <utility>

namespace shoal::detail {

/// Shows that long work goes on, with a line every few seconds. Short work stays silent. Any thread may call
/// it.
class SlowProgress {
 public:
  using Log = std::function<void(const std::string&)>;

  /// An empty `log` gets nothing.
  explicit SlowProgress(Log log, std::chrono::milliseconds interval = std::chrono::seconds(5))
      : log_(std::move(log)), interval_(interval) {}

  /// Logs `line()` if that is due.
  template <class Line>
  void report(const Line& line) {
    if (!log_) return;
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock || Clock::now() - shown_ < interval_) return;
    log_(line());
    shown_ = Clock::now();
  }

 private:
  using Clock = std::chrono::steady_clock;

  Log log_;
  std::chrono::milliseconds interval_;
  std::mutex mutex_;
  Clock::time_point shown_ = Clock::now();
};

}  // namespace shoal::detail
