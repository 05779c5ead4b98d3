#pragma once

// What a replica does with the calls that it takes.

#include <cstdint>

#include "serve/metrics.h"
#include "serve/replica_pool.h"
#include "shoal/serve.h"

namespace shoal::detail {

/// Compiles every batch size first. A batch is whatever is waiting, so a lone request waits for no other.
ReplicaPool::Serve predicting_replica(const serve::Ensemble& ensemble, std::int64_t max_batch,
                                      ServingMetrics& metrics);

/// Takes calls between its steps, so that they share those. A stream shows that it is alive, so its time-out
/// runs only once `is_ending` says that the server or this version is.
ReplicaPool::Serve generating_replica(const models::LanguageModel& model, const std::vector<Device>& devices,
                                      const serve::ServerOptions& options, std::function<bool()> is_ending,
                                      ServingMetrics& metrics);

}  // namespace shoal::detail
