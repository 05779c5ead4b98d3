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

  /// Ends the recording early, which lets another Profiler start. What it has recorded stays.
  void stop();

  /// A table for people: the time by op and shape, most first, with the rates achieved. Its last line is the
  /// parallelism: all work over the longest chain of tasks, and so the most cores that these steps could use.
  [[nodiscard]] std::string summary() const;

  /// JSON in Chrome's trace format, which Perfetto opens. It has one track per device and one for
  /// communication, and holds the first 200,000 events.
  [[nodiscard]] std::string chrome_trace() const;

 private:
  std::shared_ptr<detail::Recording> recording_;
  bool stopped_ = false;
};

}  // namespace shoal
