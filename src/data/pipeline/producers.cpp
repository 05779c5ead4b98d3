// Ready-made queues and their runners.

#include <utility>

#include "base/fail.h"
#include "data/permutation.h"
#include "data/pipeline/cursor.h"
#include "data/pipeline/stacking.h"
#include "shoal/coordinator.h"

namespace shoal::data {
namespace {

Queue produce_epochs(Coordinator& coordinator, const char* caller, std::int64_t count,
                     std::function<Element(std::int64_t)> at, const InputOptions& options) {
  detail::check_positive(caller, "the number of elements", count);
  detail::check_positive(caller, "the capacity", options.capacity);
  auto produce = [=, at = std::move(at), given = std::int64_t{0}](const WaitLimit& /*limit*/) mutable {
    const std::int64_t epoch = given / count;
    if (epoch == options.epochs) throw OutOfRange("the last epoch is over.");
    const std::int64_t position = given++ % count;
    return at(options.shuffle ? detail::Permutation(count, options.seed, epoch)[position] : position);
  };
  const QueueRunner runner{FIFOQueue({.capacity = options.capacity, .name = caller}), {std::move(produce)}};
  runner.start(coordinator);
  return runner.queue;
}

QueueOptions queue_for(const char* caller, const BatchOptions& options, std::int64_t reserve) {
  detail::check_positive(caller, "batch", options.batch);
  detail::check_positive(caller, "threads", options.threads);
  const std::int64_t ample = reserve + (options.threads + 2) * options.batch;
  return {.capacity = options.capacity != 0 ? options.capacity : ample, .name = caller};
}

Producer batches_of(Coordinator& coordinator, const Queue& queue, const std::vector<Producer>& producers,
                    const BatchOptions& options) {
  QueueRunner runner{queue, {}, options.enqueue_many};
  for (const Producer& producer : producers) {
    // The threads share one producer, with whatever state it has.
    const auto shared = std::make_shared<Producer>(producer);
    runner.producers.insert(runner.producers.end(), static_cast<std::size_t>(options.threads),
                            [shared](const WaitLimit& limit) { return (*shared)(limit); });
  }
  runner.start(coordinator);
  return [queue, options](const WaitLimit& limit) {
    return options.allow_smaller_final_batch ? queue.dequeue_up_to(options.batch, limit)
                                             : queue.dequeue_many(options.batch, limit);
  };
}

}  // namespace

Queue slice_input_producer(Coordinator& coordinator, const Element& batch, const InputOptions& options) {
  const char* caller = "slice_input_producer";
  return produce_epochs(
      coordinator, caller, detail::count_rows(caller, batch),
      [whole = detail::contiguous(batch)](std::int64_t row) { return detail::row_of(whole, row); }, options);
}

Queue string_input_producer(Coordinator& coordinator, const std::vector<std::string>& strings,
                            const InputOptions& options) {
  return produce_epochs(
      coordinator, "string_input_producer", std::ssize(strings),
      [strings](std::int64_t index) { return Bytes(strings[static_cast<std::size_t>(index)]); }, options);
}

Queue range_input_producer(Coordinator& coordinator, std::int64_t count, const InputOptions& options) {
  return produce_epochs(
      coordinator, "range_input_producer", count,
      [](std::int64_t index) { return Array(std::vector{index}, {}); }, options);
}

Producer batch(Coordinator& coordinator, Producer producer, const BatchOptions& options) {
  return batch_join(coordinator, {std::move(producer)}, options);
}

Producer batch_join(Coordinator& coordinator, const std::vector<Producer>& producers,
                    const BatchOptions& options) {
  const QueueOptions queue = queue_for("batch", options, 0);
  if (options.dynamic_pad) return batches_of(coordinator, PaddingFIFOQueue(queue), producers, options);
  return batches_of(coordinator, FIFOQueue(queue), producers, options);
}

Producer shuffle_batch(Coordinator& coordinator, Producer producer, const BatchOptions& options) {
  return shuffle_batch_join(coordinator, {std::move(producer)}, options);
}

Producer shuffle_batch_join(Coordinator& coordinator, const std::vector<Producer>& producers,
                            const BatchOptions& options) {
  if (options.dynamic_pad) detail::fail("shuffle_batch: it cannot pad. Shuffle the input, and use batch.");
  const RandomShuffleQueue queue(queue_for("shuffle_batch", options, options.min_after_dequeue),
                                 options.min_after_dequeue, options.seed);
  return batches_of(coordinator, queue, producers, options);
}

}  // namespace shoal::data
