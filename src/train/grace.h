#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "shoal/cancellation.h"

namespace shoal::detail {

/// A token that is cancelled a while after another, which gives work the time to reach a good place to stop.
class GracePeriod {
 public:
  GracePeriod(CancellationToken request, std::chrono::milliseconds length)
      : timer_([this, request = std::move(request), length](const std::stop_token& stop) {
          constexpr std::chrono::milliseconds kPoll{50};
          std::mutex mutex;
          std::unique_lock lock(mutex);
          std::condition_variable_any asleep;
          const auto sleep = [&](std::chrono::milliseconds time) {
            return !asleep.wait_for(lock, stop, time, [&] { return stop.stop_requested(); });
          };
          while (!request.cancelled() && sleep(kPoll)) {
          }
          if (sleep(length)) token_.cancel();
        }) {}

  [[nodiscard]] const CancellationToken& token() const { return token_; }

 private:
  CancellationToken token_;
  std::jthread timer_;
};

}  // namespace shoal::detail
