#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

#include "base/function_ref.h"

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

/// Runs a kernel and records it likewise, with the times of its tasks. Some calls are cut into the finest
/// tasks, and those count only towards the longest chain.
void profile_kernel(const Work& work, std::string_view track, FunctionRef<void()> run);

/// While it lives, the work of this thread is one of `count` like branches that could all run at once, such
/// as the shards of a step. The longest chain passes through only one of them.
class ProfileBranch {
 public:
  explicit ProfileBranch(std::int64_t count);
  ProfileBranch(const ProfileBranch&) = delete;
  ProfileBranch& operator=(const ProfileBranch&) = delete;
  ~ProfileBranch();

 private:
  std::int64_t outer_;
};

}  // namespace shoal::detail
