#include "train/stream_sharing.h"

#include <algorithm>

#include "base/fail.h"
#include "cluster/collectives.h"
#include "cluster/job.h"
#include "shoal/processes.h"

namespace shoal::detail {

TrainerOptions fit_to_stream(TrainerOptions options, const BatchStream& stream) {
  const std::int64_t rows = stream.first().array().shape(0);
  if (options.batch != TrainerOptions().batch && options.batch != rows) {
    fail(
        "the batch is {}, but each element of a dataset is one step's batch, and the first has {} rows. "
        "Leave that "
        "option out, and end the dataset with a stage `batch`.",
        options.batch, rows);
  }
  options.batch = rows;
  if (options.patience > 0 && options.eval_every == 0)
    fail("patience is set, and the length of a dataset's epoch is not known in advance. Set eval_every too.");
  if (options.strategy == TrainingStrategy::sync) return options;
  if (options.steps == 0)
    fail("the strategy {} has to know the last step in advance, which a dataset does not tell. Set steps.",
         options.strategy.name());
  if (stream.is_live())
    fail(
        "workers can share a queue only if they meet at every step. Use the strategy sync, or a dataset of "
        "files.");
  return options;
}

void announce_stream(const BatchStream& stream, const TrainerOptions& options) {
  const bool is_job = Job::current() != nullptr;
  if (process_index() != 0 || (options.out.empty() && !is_job)) return;
  if (stream.is_live()) {
    options.log(
        fmt::format("warning: the dataset takes from a queue, whose position cannot be saved. A resume goes "
                    "on with what the queue "
                    "holds then, so examples may be repeated or missed, and the bits differ.{}",
                    is_job ? " The workers take turns to give a batch from their own queues, so feed each "
                             "with other examples."
                           : ""));
  } else if (stream.has_generator()) {
    options.log(
        "A resume, and each worker, runs the dataset's generator up to its place. It has to give the same "
        "elements every time.");
  }
}

bool share_batch(BatchStream& stream, std::int64_t step, std::int64_t epochs, const WaitLimit& wait) {
  if (process_count() == 1) return stream.fetch(step, epochs);
  const std::string purpose = fmt::format("the batch of step {}", step + 1);
  if (!stream.is_live()) {
    const bool has_batch = stream.fetch(step, epochs);
    const Note own{has_batch ? static_cast<double>(std::stoul(stream.checksum(step), nullptr, 16)) : -1};
    if (std::ranges::count(gather_notes(purpose, own, wait), own) == process_count()) return has_batch;
    fail(
        "the workers' datasets differ in the batch of step {}. Give all the same one, without `shard`: the "
        "Trainer "
        "divides each batch among them. For elements that cannot be repeated, use Dataset::from_queue.",
        step + 1);
  }
  // A worker whose queue has ended passes its turn on.
  for (std::int64_t turn = step; turn < step + process_count(); ++turn) {
    const std::int64_t giver = turn % process_count();
    const bool gives = giver == process_index() && stream.fetch(step, epochs);
    const std::string batch = gather_texts(purpose, gives ? stream.pack(step) : "", wait)[giver];
    if (batch.empty()) continue;
    stream.adopt(step, batch);
    return true;
  }
  return false;
}

void share_position(BatchStream& stream, std::int64_t step, const WaitLimit& wait) {
  const std::vector<Note> stand =
      gather_notes("comparing streams", {stream.stands_at(step) ? 1.0 : 0.0}, wait);
  if (std::ranges::count(stand, Note{1.0}) == std::ssize(stand)) return;
  const auto leader = std::ranges::find(stand, Note{1.0}) - stand.begin();
  if (leader == std::ssize(stand)) fail<JobEnded>("no worker has the dataset's position at step {}.", step);
  const std::vector<std::string> saved =
      gather_texts("sharing a stream's position", leader == process_index() ? stream.save(step) : "", wait);
  if (!stream.stands_at(step)) stream.restore(saved[leader]);
}

}  // namespace shoal::detail
