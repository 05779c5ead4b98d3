#pragma once

// What a Trainer does for data that comes as a stream of batches.

#include "shoal/detail/batch_stream.h"
#include "shoal/trainer.h"

namespace shoal::detail {

/// `options` with the stream's batch. Throws for options that need to know the data in advance.
TrainerOptions fit_to_stream(TrainerOptions options, const BatchStream& stream);
/// Says what a resume and a job cannot promise for this stream, if anything.
void announce_stream(const BatchStream& stream, const TrainerOptions& options);

/// Gives all workers the batch of `step`, or tells all that there is none in the first `epochs`. Each reads a
/// stream that repeats, and they compare what they got. Live ones are each worker's own, and take turns to
/// give the batch to all.
bool share_batch(BatchStream& stream, std::int64_t step, std::int64_t epochs, const WaitLimit& wait);
/// Brings the streams of all workers to `step`, where one of them stands.
void share_position(BatchStream& stream, std::int64_t step, const WaitLimit& wait);

}  // namespace shoal::detail
