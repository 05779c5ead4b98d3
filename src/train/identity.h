#pragma once

// What tells one run from another: the things that a resume, and the workers of one job, must have in common.

#include "run/checkpoint.h"
#include "step/options.h"

namespace shoal::detail {

/// The shards of the run that wrote `checkpoint`, or 0 if they were for another mesh.
int saved_shards(const Checkpoint& checkpoint, const TrainerOptions& options);

/// The content of config.toml.
Settings settings_of(const TrainerOptions& options);

/// See `Checkpoint::identity`.
Metadata identity_of(const TrainerOptions& options, const TrainingInputs& inputs);
/// What all workers of a job compare when they meet. It is empty outside a job.
Metadata job_identity_of(const TrainerOptions& options, const TrainingInputs& inputs);

/// `objective`, with a sample of its data for a fingerprint if it has none.
Objective with_fingerprint(Objective objective);

// The entries of an identity that hold digests of the traced loss and optimizer, and the release that traced
// them. They may change on a resume, as long as steps remain.
inline constexpr const char* kTracedLoss = "traced.loss";
inline constexpr const char* kTracedOptimizer = "traced.optimizer";
inline constexpr const char* kTracedBy = "traced.by";

/// Whether the two identities have different digests under `key`. Those of different releases cannot be
/// compared.
bool is_traced_differently(const Metadata& saved, const Metadata& now, const char* key);

/// Throws, naming the first difference, unless a run with this identity can go on from `checkpoint`.
void check_resumable(const Checkpoint& checkpoint, const TrainerOptions& options, const Metadata& identity);

/// The given weights that `TrainerOptions::adapters_only` keeps out of the run folder.
NamedArrays omitted_weights(const TrainerOptions& options, const TrainingInputs& inputs);

}  // namespace shoal::detail
