#pragma once

#include <csignal>
#include <mutex>
#include <utility>
#include <vector>

#include <membership.pb.h>

#include "base/descriptor.h"

namespace shoal::detail {

/// Turns signals and the coordinator's notices into something that one thread can poll. One at a time.
class LauncherInbox {
 public:
  LauncherInbox();
  LauncherInbox(const LauncherInbox&) = delete;
  LauncherInbox& operator=(const LauncherInbox&) = delete;
  ~LauncherInbox();

  /// From now on, the signals that a launcher passes on come here instead of acting.
  void catch_signals();

  /// Readable when there is something to take, or a child has ended.
  [[nodiscard]] int descriptor() const { return read_.get(); }
  /// Safe on any thread.
  void post(const wire::Notice& notice);

  /// Call this one first.
  std::vector<int> take_signals();
  std::vector<wire::Notice> take_notices();

 private:
  Descriptor read_, write_;
  std::vector<std::pair<int, struct sigaction>> previous_;
  std::mutex mutex_;
  std::vector<wire::Notice> notices_;
};

}  // namespace shoal::detail
