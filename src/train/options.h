#pragma once

// What follows from TrainerOptions.

#include <cstdint>

#include "shoal/trainer.h"
#include "train/checkpoint.h"

namespace shoal::detail {

/// `options`, checked, with devices, a log and what else follows from them filled in.
TrainerOptions complete(TrainerOptions options, std::int64_t examples);

/// The shards of a run that does not say how many it wants.
int default_shards(const TrainerOptions& options, int devices, std::int64_t examples);
/// 0 if they were for another mesh.
int saved_shards(const Checkpoint& checkpoint, const TrainerOptions& options);

/// The content of config.toml.
Settings settings_of(const TrainerOptions& options);

/// See `Checkpoint::identity`.
Metadata identity_of(const TrainerOptions& options, const FlatModel& model,
                     const data::Source<Arrays>& source);

/// Throws, naming the first difference, unless a run with this identity can go on from `checkpoint`.
void check_resumable(const Checkpoint& checkpoint, const TrainerOptions& options, const Metadata& identity);

}  // namespace shoal::detail
