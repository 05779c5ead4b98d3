#pragma once

// What a replica does with the calls that it takes.

#include <cstdint>

#include "serve/metrics.h"
#include "serve/replica_pool.h"
#include "shoal/ensemble.h"
#include "shoal/pretrained.h"

namespace shoal::detail {

/// Compiles every batch size first. A batch is whatever is waiting, so a lone request waits for no other.
ReplicaPool::Serve predicting_replica(const serve::Ensemble& ensemble, std::int64_t max_batch,
                                      ServingMetrics& metrics);

ReplicaPool::Serve generating_replica(const models::LanguageModel& model, const Device& device,
                                      ServingMetrics& metrics);

}  // namespace shoal::detail
