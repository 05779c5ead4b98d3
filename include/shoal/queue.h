#pragma once

// Blocking queues of elements, with the names and meanings of TensorFlow's.

#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shoal/cancellation.h"
#include "shoal/element.h"
#include "shoal/error.h"

namespace shoal::data {

/// One leaf of a queue's elements.
struct Component {
  ValueType type;
  /// Without one any shape may go in, and elements come out only one by one. -1 marks an axis that a
  /// PaddingFIFOQueue pads.
  std::optional<Shape> shape{};
};

struct QueueOptions {
  /// Negative for no bound.
  std::int64_t capacity = 32;
  /// With none, they are those of the first element that is offered.
  std::vector<Component> components{};
  /// For errors.
  std::string name{};
};

/// A handle: copies share the queue, and any thread may use it. Blocked calls are served in the order they
/// came. A call that runs out of time throws DeadlineExceeded, and one that is cancelled throws Cancelled.
class Queue {
 public:
  /// Waits for room. Throws Cancelled if the queue is closed.
  void enqueue(Element element, const WaitLimit& limit = {}) const;
  /// Enqueues the rows of `batch`, with no others between them. An error says how many went in.
  void enqueue_many(const Element& batch, const WaitLimit& limit = {}) const;

  /// Waits for an element. Throws OutOfRange if the queue is closed and empty.
  [[nodiscard]] Element dequeue(const WaitLimit& limit = {}) const;
  /// `count` elements as one batch, which may exceed the capacity. If it throws, they stay in the queue, in
  /// order.
  [[nodiscard]] Element dequeue_many(std::int64_t count, const WaitLimit& limit = {}) const;
  /// The same, but a closed queue gives the fewer that it has.
  [[nodiscard]] Element dequeue_up_to(std::int64_t count, const WaitLimit& limit = {}) const;

  /// Sees the elements that a dequeue has got. If it throws they are next again, even in a closed queue.
  using Approve = std::function<void(const std::vector<Element>&)>;
  /// For a caller that may be unable to deliver: `dequeue` without a `count`, and otherwise one of the
  /// others.
  [[nodiscard]] Element dequeue_approved(std::optional<std::int64_t> count, bool up_to,
                                         const Approve& approve, const WaitLimit& limit = {}) const;

  /// Lets no more in. It waits behind the enqueues that are blocked, and throws Cancelled if already closed.
  void close(const WaitLimit& limit = {}) const;
  /// Closes at once, and the blocked enqueues throw Cancelled. What is in the queue can still be taken.
  void close_and_cancel() const;
  /// Closes at once, and every enqueue and dequeue, blocked or later, throws `error`. The first error stays.
  void abort(std::exception_ptr error) const;

  /// Without those that a blocked `dequeue_many` has gathered.
  [[nodiscard]] std::int64_t size() const;
  [[nodiscard]] bool is_closed() const;
  /// How many calls are blocked now.
  [[nodiscard]] std::int64_t waiting() const;

 protected:
  enum class Kind : std::uint8_t { fifo, padding, random };
  Queue(Kind kind, QueueOptions options, std::int64_t min_after_dequeue = 0, std::uint64_t seed = 0);

 private:
  class State;
  std::shared_ptr<State> state_;
};

struct FIFOQueue : Queue {
  explicit FIFOQueue(QueueOptions options = {}) : Queue(Kind::fifo, std::move(options)) {}
};

/// Batches are padded with zeros or empty strings to their longest element.
struct PaddingFIFOQueue : Queue {
  explicit PaddingFIFOQueue(QueueOptions options = {}) : Queue(Kind::padding, std::move(options)) {}
};

/// Gives a random element, and keeps `min_after_dequeue` back to draw from until it is closed.
struct RandomShuffleQueue : Queue {
  RandomShuffleQueue(QueueOptions options, std::int64_t min_after_dequeue, std::uint64_t seed = 0)
      : Queue(Kind::random, std::move(options), min_after_dequeue, seed) {}
};

}  // namespace shoal::data
