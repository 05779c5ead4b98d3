#pragma once

#include <memory>
#include <string>

namespace shoal {

namespace detail {
class Recording;
}

/// While it lives, every step of a compiled program is timed, on all threads. One at a time.
class Profiler {
 public:
  Profiler();
  Profiler(const Profiler&) = delete;
  Profiler& operator=(const Profiler&) = delete;
  ~Profiler();

  /// A table for people: the time by op and shape, most first, with the rates achieved.
  [[nodiscard]] std::string summary() const;

  /// JSON in Chrome's trace format, which Perfetto opens. It has one track per device and one for
  /// communication, and holds the first 200,000 events.
  [[nodiscard]] std::string chrome_trace() const;

 private:
  std::shared_ptr<detail::Recording> recording_;
};

}  // namespace shoal
