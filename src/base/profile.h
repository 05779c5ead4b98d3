#pragma once

#include <chrono>
#include <string>
#include <string_view>

namespace shoal::detail {

inline constexpr std::string_view kCommunicationTrack = "communication";

/// What a profile says about one piece of work.
struct Work {
  std::string name;
  std::string operands{};
  std::string scope{};
  double flops = 0;
  /// Read and written.
  double bytes = 0;
  /// It encloses or repeats other work, which the summary counts instead.
  bool uncounted = false;
};

using ProfileClock = std::chrono::steady_clock;

/// Whether a Profiler is alive. It is cheap enough to ask for every run.
bool is_profiling();

/// Adds `work`, from `start` until now, to the profile, and shows it on `track`.
void record_work(const Work& work, std::string_view track, ProfileClock::time_point start);

}  // namespace shoal::detail
