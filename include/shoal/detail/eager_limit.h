#pragma once

#include "shoal/cancellation.h"

namespace shoal::detail {

/// While it lives, loops that this thread runs outside any compiled function end when `limit` is cancelled.
class EagerLimit {
 public:
  explicit EagerLimit(const WaitLimit& limit);
  EagerLimit(const EagerLimit&) = delete;
  EagerLimit& operator=(const EagerLimit&) = delete;
  ~EagerLimit();

 private:
  const WaitLimit* outer_;
};

}  // namespace shoal::detail
