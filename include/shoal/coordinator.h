#pragma once

// Threads that fill queues, and stop together.

#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "shoal/queue.h"

namespace shoal::data {

/// Owns a group of threads. The first error stops them all, and `join` throws it. Any thread may use it.
class Coordinator {
 public:
  Coordinator();
  Coordinator(const Coordinator&) = delete;
  Coordinator& operator=(const Coordinator&) = delete;
  /// Requests a stop, and waits for the threads.
  ~Coordinator();

  /// Runs `work` on a new thread. Its waits should take `limit`, which ends when a stop is requested. If it
  /// throws, a stop is requested with that error; OutOfRange, the end of the input, requests one without.
  void spawn(std::string name, std::function<void(const WaitLimit& limit)> work);

  /// The first error is kept, even if it comes after a request without one.
  void request_stop(std::exception_ptr error = nullptr);
  [[nodiscard]] bool should_stop() const;
  void wait_for_stop(const WaitLimit& limit = {}) const;
  /// Calls `callback` with the error, or null, when a stop is requested; at once if one was. It must not use
  /// the coordinator.
  void on_stop(std::function<void(const std::exception_ptr& error)> callback);

  /// Waits for all threads to end, then throws the first error. DeadlineExceeded names those that still run.
  void join(const WaitLimit& limit = {});

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// Gives the next element, or throws OutOfRange at the end.
using Producer = std::function<Element(const WaitLimit& limit)>;

/// Fills a queue from one thread per producer.
struct QueueRunner {
  Queue queue;
  std::vector<Producer> producers;
  /// Whether each product is a batch, whose rows are enqueued.
  bool enqueue_many = false;

  /// The queue closes when the last producer ends or the coordinator stops. If any of the coordinator's
  /// threads fails, all who use the queue get that error.
  void start(Coordinator& coordinator) const;
};

struct InputOptions {
  /// Negative for ever.
  std::int64_t epochs = -1;
  /// Each epoch in a new order.
  bool shuffle = true;
  std::uint64_t seed = 0;
  std::int64_t capacity = 32;
};

/// A running queue of the rows of `batch`, which closes after the last epoch.
Queue slice_input_producer(Coordinator& coordinator, const Element& batch, const InputOptions& options = {});
/// Of strings, such as the names of files for a Reader.
Queue string_input_producer(Coordinator& coordinator, const std::vector<std::string>& strings,
                            const InputOptions& options = {});
/// Of the i64 numbers below `count`.
Queue range_input_producer(Coordinator& coordinator, std::int64_t count, const InputOptions& options = {});

struct BatchOptions {
  /// Elements in each.
  std::int64_t batch = 32;
  /// How many threads call each producer. With one in all, `batch` keeps the order.
  int threads = 1;
  /// 0 leaves room for a few batches beyond `min_after_dequeue`.
  std::int64_t capacity = 0;
  bool enqueue_many = false;
  /// Otherwise the elements that do not fill a batch are left over.
  bool allow_smaller_final_batch = false;
  /// For `batch` and `batch_join`: pads to the longest element.
  bool dynamic_pad = false;
  /// For the shuffling forms.
  std::int64_t min_after_dequeue = 1000;
  std::uint64_t seed = 0;
};

// Each starts a queue that the producers fill, and returns a producer of its batches.
Producer batch(Coordinator& coordinator, Producer producer, const BatchOptions& options);
Producer batch_join(Coordinator& coordinator, const std::vector<Producer>& producers,
                    const BatchOptions& options);
Producer shuffle_batch(Coordinator& coordinator, Producer producer, const BatchOptions& options);
Producer shuffle_batch_join(Coordinator& coordinator, const std::vector<Producer>& producers,
                            const BatchOptions& options);

}  // namespace shoal::data
