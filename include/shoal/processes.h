#pragma once

// This process's place in its job. Before `distributed::initialize`, a job is one process.

#include <cstdint>

#include "shoal/error.h"

namespace shoal {

/// From 0 to `process_count() - 1`. Both change when the job loses or gains a process.
int process_index();
int process_count();

/// Running totals of what this process has exchanged with the others.
struct TrafficCounters {
  /// With Gloo's framing, without TCP's.
  std::int64_t bytes_sent = 0;
  /// Spent in exchanges with no computation to hide them.
  double seconds_waited = 0;
  std::int64_t messages_sent = 0;
};
TrafficCounters traffic_counters();

}  // namespace shoal
