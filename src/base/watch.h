#pragma once

#include <functional>
#include <list>

namespace shoal::detail {

/// While it lives, `check` is called about every 10 ms on a thread that all watches share. That ends waits
/// which cannot look at a token or a clock themselves. `check` must not block, throw or make a Watch.
class Watch {
 public:
  explicit Watch(std::function<void()> check);
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;
  ~Watch();

 private:
  std::list<std::function<void()>>::iterator entry_;
};

}  // namespace shoal::detail
