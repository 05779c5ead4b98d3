#pragma once

// This process's place in its job. Before `distributed::initialize`, a job is one process.

#include <cstdint>

#include "shoal/error.h"

namespace shoal {

/// A process of the job died, froze, left or failed, so a collective cannot finish. The message names it.
/// A Trainer and `distributed::run_steps` recover from this by themselves.
class WorkerLost : public Error {
 public:
  using Error::Error;
};

/// From 0 to `process_count() - 1`. Both change when the job loses or gains a process.
int process_index();
int process_count();

/// Running totals of what this process has exchanged with the others.
struct Traffic {
  /// With Gloo's framing, without TCP's.
  std::int64_t bytes_sent = 0;
  /// Spent in exchanges with no computation to hide them.
  double seconds_waited = 0;
};
Traffic traffic();

}  // namespace shoal
