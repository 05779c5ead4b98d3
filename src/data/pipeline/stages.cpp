// The stages that read one pass of one input.

#include <utility>

#include "base/fail.h"
#include "data/permutation.h"
#include "data/pipeline/cursor.h"
#include "data/pipeline/stacking.h"

namespace shoal::data {
namespace {

using detail::add_stage;
using detail::Archive;
using detail::check_positive;
using detail::Cursor;
using detail::CursorPointer;

class Mapped final : public Cursor {
 public:
  Mapped(CursorPointer input, std::function<Element(const Element&)> function)
      : input_(std::move(input)), function_(std::move(function)) {}

  std::optional<Element> next(const WaitLimit& limit) override {
    const std::optional<Element> element = input_->next(limit);
    return element ? std::optional(function_(*element)) : std::nullopt;
  }
  void archive(Archive& archive) override { input_->archive(archive); }

 private:
  CursorPointer input_;
  std::function<Element(const Element&)> function_;
};

/// Keeps the elements that pass a test, among the first `most`.
class Selected final : public Cursor {
 public:
  using Test = std::function<bool(std::int64_t index, const Element&)>;

  Selected(CursorPointer input, Test keep, std::int64_t most = Dataset::kAll)
      : input_(std::move(input)), keep_(std::move(keep)), most_(most) {}

  std::optional<Element> next(const WaitLimit& limit) override {
    while (most_ < 0 || seen_ < most_) {
      detail::Outcome outcome = detail::Outcome::of([&] { return input_->next(limit); });
      if (outcome.ended()) break;
      // An error counts, so that the others keep their places, and is never passed over.
      const std::int64_t index = seen_++;
      if (outcome.error || keep_(index, *outcome.element)) return std::move(outcome).unwrap();
    }
    return std::nullopt;
  }
  void archive(Archive& archive) override {
    archive.field(seen_);
    input_->archive(archive);
  }

 private:
  CursorPointer input_;
  Test keep_;
  std::int64_t most_, seen_ = 0;
};

class Batched final : public Cursor {
 public:
  Batched(CursorPointer input, std::int64_t size, bool drop_remainder, std::optional<PaddingOptions> padding)
      : input_(std::move(input)),
        size_(size),
        drop_remainder_(drop_remainder),
        padding_(std::move(padding)) {}

  std::optional<Element> next(const WaitLimit& limit) override {
    if (std::optional<Element> batch = padding_ ? std::nullopt : input_->next_batch(size_, limit))
      return drop_remainder_ && detail::count_rows("batch", *batch) < size_ ? std::nullopt : std::move(batch);
    while (std::ssize(gathered_) < size_) {
      detail::Outcome outcome = detail::Outcome::of([&] { return input_->next(limit); });
      if (outcome.ended()) break;
      // As in tf.data, an error takes the place of its whole batch.
      if (outcome.error) gathered_.clear();
      gathered_.push_back(*std::move(outcome).unwrap());
    }
    const std::vector<Element> rows = std::exchange(gathered_, {});
    if (rows.empty() || (drop_remainder_ && std::ssize(rows) < size_)) return std::nullopt;
    gathered_.reserve(rows.size());
    return padding_ ? detail::stack_elements("padded_batch", rows, &*padding_)
                    : detail::stack_elements("batch", rows);
  }
  void archive(Archive& archive) override {
    archive.list(gathered_);
    input_->archive(archive);
  }

 private:
  CursorPointer input_;
  std::int64_t size_;
  bool drop_remainder_;
  std::optional<PaddingOptions> padding_;
  std::vector<Element> gathered_;
};

class Shuffled final : public Cursor {
 public:
  Shuffled(CursorPointer input, std::int64_t size, std::uint64_t state)
      : input_(std::move(input)), size_(size), state_(state) {}

  std::optional<Element> next(const WaitLimit& limit) override {
    while (std::ssize(buffer_) < size_) {
      std::optional<Element> element = input_->next(limit);
      if (!element) break;
      buffer_.push_back(std::move(*element));
    }
    if (buffer_.empty()) return std::nullopt;
    std::swap(buffer_[detail::mix(state_++) % buffer_.size()], buffer_.back());
    Element drawn = std::move(buffer_.back());
    buffer_.pop_back();
    return drawn;
  }
  void archive(Archive& archive) override {
    archive.field(state_);
    archive.list(buffer_);
    input_->archive(archive);
  }

 private:
  CursorPointer input_;
  std::int64_t size_;
  std::uint64_t state_;
  std::vector<Element> buffer_;
};

}  // namespace

Dataset Dataset::map(ElementFunction<Element> function, int threads) const {
  check_positive("map", "threads", threads);
  // Both kinds store a position differently; the number of threads does not matter to it.
  return detail::make_dataset(
      {stage().description.then(threads == 1 ? "map()" : "map(parallel)"),
       [input = *this, call = std::move(function.call), threads](std::uint64_t epoch) -> CursorPointer {
         if (threads == 1) return std::make_unique<Mapped>(input.stage().open(epoch), call);
         // Twice the threads, so that one slow element does not idle the others.
         return detail::read_ahead(input.stage().open(epoch), std::int64_t{2} * threads,
                                   input.stage().detachable, threads, call);
       },
       stage().previewable&& threads == 1});
}

Dataset Dataset::filter(ElementFunction<bool> keep) const {
  return add_stage<Selected>(*this, "filter()",
                             [call = std::move(keep.call)](std::int64_t /*index*/, const Element& element) {
                               return call(element);
                             });
}

Dataset Dataset::skip(std::int64_t count) const {
  if (count < 0) return take(0);
  return add_stage<Selected>(*this, fmt::format("skip({})", count),
                             [=](std::int64_t index, const Element& /*element*/) { return index >= count; });
}

Dataset Dataset::take(std::int64_t count) const {
  detail::Stage taken = add_stage<Selected>(
                            *this, fmt::format("take({})", count),
                            [](std::int64_t /*index*/, const Element& /*element*/) { return true; }, count)
                            .stage();
  if (count >= 0) taken.description = taken.description.endless_if(false);
  return detail::make_dataset(std::move(taken));
}

Dataset Dataset::shard(std::int64_t count, std::int64_t index) const {
  check_positive("shard", "the count", count);
  if (index < 0 || index >= count) detail::fail("shard: the index is {}. Use 0 to {}.", index, count - 1);
  return add_stage<Selected>(
      *this, fmt::format("shard({}, {})", count, index),
      [=](std::int64_t seen, const Element& /*element*/) { return seen % count == index; });
}

Dataset Dataset::batch(std::int64_t size, bool drop_remainder) const {
  check_positive("batch", "the size", size);
  return add_stage<Batched>(*this, fmt::format("batch({}, {})", size, drop_remainder), size, drop_remainder,
                            std::optional<PaddingOptions>());
}

Dataset Dataset::padded_batch(std::int64_t size, PaddingOptions padding, bool drop_remainder) const {
  check_positive("padded_batch", "the size", size);
  if (const auto first = detail::preview(*this)) detail::check_padding("padded_batch", padding, *first);
  return add_stage<Batched>(*this, fmt::format("padded_batch({}, {})", size, drop_remainder), size,
                            drop_remainder, std::optional(std::move(padding)));
}

Dataset Dataset::shuffle(std::int64_t buffer_size, std::uint64_t seed) const {
  check_positive("shuffle", "the buffer size", buffer_size);
  return detail::make_dataset({stage().description.then(fmt::format("shuffle({}, {})", buffer_size, seed)),
                               [=, input = *this](std::uint64_t epoch) {
                                 return std::make_unique<Shuffled>(input.stage().open(epoch), buffer_size,
                                                                   detail::mix(detail::mix(seed) + epoch));
                               }});
}

Dataset Dataset::prefetch(std::int64_t count) const {
  check_positive("prefetch", "the count", count);
  return detail::make_dataset(
      {stage().description.then("prefetch()"), [count, input = *this](std::uint64_t epoch) {
         return detail::read_ahead(input.stage().open(epoch), count, input.stage().detachable);
       }});
}

}  // namespace shoal::data
