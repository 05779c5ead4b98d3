#pragma once

// Input pipelines with the names and meanings of tf.data.

#include <cstdint>
#include <functional>
#include <iterator>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "shoal/cancellation.h"
#include "shoal/element.h"

namespace shoal::detail {

class Cursor;
struct Stage;

template <class Result, class... Parameters>
auto spread_element(std::function<Result(Parameters...)> function) {
  return [function = std::move(function)](const data::Element& element) {
    if constexpr (sizeof...(Parameters) == 1) {
      return function(element.as<std::decay_t<Parameters>>()...);
    } else {
      return std::apply(function, element.as<std::tuple<std::decay_t<Parameters>...>>());
    }
  };
}

}  // namespace shoal::detail

namespace shoal::data {

class Queue;

/// A function of one element. It takes the `Element`, any tree that `Element::as` gives, or a parameter per
/// leaf. Its parameters cannot be `auto`.
template <class Result>
struct ElementFunction {
  template <class Function>
    requires(!std::is_same_v<Function, ElementFunction>)
  ElementFunction(Function function) : call(detail::spread_element(std::function(std::move(function)))) {}

  std::function<Result(const Element&)> call;
};

struct PaddingOptions {
  /// One per leaf, where -1 is the longest in the batch. With none, every axis is padded to the longest.
  std::vector<Shape> shapes{};
  /// One number or string per leaf. With none, zeros and empty strings.
  std::vector<Value> values{};
};

struct InterleaveOptions {
  /// How many datasets are open at a time, and how many elements each gives in its turn.
  std::int64_t cycle_length = 2;
  std::int64_t block_length = 1;
  /// Reads each open dataset ahead on a thread of its own. The order is the same.
  bool parallel = false;
};

/// One pass over a dataset. Use it from one thread at a time. Destroying it cancels and joins its threads.
class Iterator {
 public:
  Iterator(Iterator&& other) noexcept;
  Iterator& operator=(Iterator&& other) noexcept;
  ~Iterator();

  /// Nothing at the end. An error takes the place of its element, and the next call goes on after it. After
  /// DeadlineExceeded or Cancelled nothing is lost.
  std::optional<Element> next(const WaitLimit& limit);
  std::optional<Element> next() { return next(default_limit_); }

  /// The position, with all that shuffle buffers and background threads hold, for `Dataset::restore`.
  [[nodiscard]] std::string save(const WaitLimit& limit = {});

  /// For a range-for over the remaining elements.
  class Position {
   public:
    using value_type = Element;
    using difference_type = std::ptrdiff_t;

    explicit Position(std::shared_ptr<Iterator> iterator) : iterator_(std::move(iterator)) { ++*this; }
    const Element& operator*() const { return *element_; }
    Position& operator++() {
      element_ = iterator_->next();
      return *this;
    }
    void operator++(int) { ++*this; }
    bool operator==(std::default_sentinel_t /*end*/) const { return !element_; }

   private:
    std::shared_ptr<Iterator> iterator_;
    std::optional<Element> element_;
  };
  Position begin() { return Position({std::shared_ptr<Iterator>(), this}); }
  [[nodiscard]] static std::default_sentinel_t end() { return {}; }

 private:
  friend class Dataset;
  Iterator(std::shared_ptr<const detail::Stage> stage, std::uint64_t epoch);

  std::shared_ptr<const detail::Stage> stage_;
  std::uint64_t epoch_;
  std::unique_ptr<detail::Cursor> cursor_;
  WaitLimit default_limit_;
};

/// A recipe for a sequence of elements. It is immutable, cheap to copy, and safe to share between threads.
///
/// Every pass gives the same elements in the same order, whatever the threads, provided that the functions
/// passed to it depend on their arguments alone. They may be called ahead of time, or once more than needed.
class Dataset {
 public:
  /// As a count: for ever, or all.
  static constexpr std::int64_t kAll = -1;

  /// i64 scalars.
  static Dataset range(std::int64_t stop) { return range(0, stop); }
  static Dataset range(std::int64_t start, std::int64_t stop, std::int64_t step = 1);
  static Dataset from_tensors(Element element);
  /// The rows of `batch`, which is held once. Rows and their batches are on the device where it is, or
  /// `device`.
  static Dataset from_tensor_slices(const Element& batch, std::optional<Device> device = {});

  /// At the end it gives nothing, or throws OutOfRange as a queue does. One that blocks should pass `limit`
  /// on.
  using Generator = std::function<std::optional<Element>(const WaitLimit& limit)>;
  /// Each pass calls `start` for a new generator. Restoring a position runs one up to it.
  static Dataset from_generator(std::function<Generator()> start);
  /// What `queue` gives, until it is closed and empty. Each element goes to one pass only, so such a dataset
  /// has no position to save.
  static Dataset from_queue(const Queue& queue);
  /// The names that match a shell pattern now, sorted. Throws if there are none.
  static Dataset list_files(const std::string& pattern);

  /// With several threads, `function` runs ahead on all of them, and the order is kept.
  [[nodiscard]] Dataset map(ElementFunction<Element> function, int threads = 1) const;
  [[nodiscard]] Dataset filter(ElementFunction<bool> keep) const;
  [[nodiscard]] Dataset batch(std::int64_t size, bool drop_remainder = false) const;
  [[nodiscard]] Dataset padded_batch(std::int64_t size, PaddingOptions padding = {},
                                     bool drop_remainder = false) const;
  [[nodiscard]] Dataset unbatch() const;
  /// Each round shuffles anew. An endless repeat ends after a round without elements.
  [[nodiscard]] Dataset repeat(std::int64_t count = kAll) const;
  /// Draws each element at random from a buffer of the next `buffer_size`.
  [[nodiscard]] Dataset shuffle(std::int64_t buffer_size, std::uint64_t seed = 0) const;
  [[nodiscard]] Dataset skip(std::int64_t count) const;
  [[nodiscard]] Dataset take(std::int64_t count) const;
  /// Every `count`th element, from `index` on.
  [[nodiscard]] Dataset shard(std::int64_t count, std::int64_t index) const;
  /// The leaves of both, until one ends. They keep their names if all have names, and those differ.
  [[nodiscard]] Dataset zip(const Dataset& other) const;
  [[nodiscard]] Dataset concatenate(const Dataset& other) const;
  [[nodiscard]] Dataset flat_map(ElementFunction<Dataset> function) const;
  [[nodiscard]] Dataset interleave(ElementFunction<Dataset> function, const InterleaveOptions& options) const;
  /// Computes each element once, and keeps it in memory for all passes.
  [[nodiscard]] Dataset cache() const;
  /// Keeps up to `count` elements ready, on a background thread.
  [[nodiscard]] Dataset prefetch(std::int64_t count) const;

  /// Another `epoch` gives the shuffles another order.
  [[nodiscard]] Iterator iterator(std::uint64_t epoch = 0) const;
  /// Goes on from `Iterator::save`, in any process. Throws if that was of other stages, or is damaged.
  [[nodiscard]] Iterator restore(std::string_view saved, const WaitLimit& limit = {}) const;

  [[nodiscard]] Iterator::Position begin() const;
  [[nodiscard]] static std::default_sentinel_t end() { return {}; }

  explicit Dataset(std::shared_ptr<const detail::Stage> stage) : stage_(std::move(stage)) {}
  [[nodiscard]] const detail::Stage& stage() const { return *stage_; }

 private:
  std::shared_ptr<const detail::Stage> stage_;
};

}  // namespace shoal::data
