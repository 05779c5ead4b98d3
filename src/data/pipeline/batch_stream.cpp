// A saved stream is an Archive of the first step that it holds, the epoch before that, how far the dataset is
// read, the batches from that step on, and the iterator's position. Without a position, the pass is read
// again up to its place.

#include "shoal/detail/batch_stream.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "base/fail.h"
#include "data/pipeline/cursor.h"
#include "data/pipeline/stacking.h"
#include "data/row_store.h"
#include "io/file.h"
#include "ops/storage.h"

namespace shoal::detail {
namespace {

using data::Element;

std::int64_t rows_of_batch(const Element& batch) {
  const auto fits = [&](const data::Value& value) {
    const Shape& shape = shape_of(value);
    return !shape.empty() && shape.front() > 0 && shape.front() == shape_of(batch.values().front()).at(0);
  };
  if (std::ranges::any_of(batch.values(),
                          [](const data::Value& value) { return !std::holds_alternative<Array>(value); }))
    fail("the dataset gives {}, and a model takes only arrays. Decode the bytes with map, or leave them out.",
         to_string(batch));
  if (batch.size() == 0 || !std::ranges::all_of(batch.values(), fits))
    fail("the dataset gives {}, which is no batch of examples. Add a stage `batch`.", to_string(batch));
  return batch.array().shape(0);
}

std::span<const std::byte> bytes_in(const Stored& stored, const Array& array) {
  return {stored.data.get(), array.nbytes()};
}

std::string checksum_of_batch(const Element& batch) {
  Checksum checksum;
  checksum.add_text(to_string(batch));
  for (std::size_t leaf = 0; leaf < batch.size(); ++leaf)
    checksum.add(bytes_in(contents(batch.array(leaf)), batch.array(leaf)));
  return checksum.hex();
}

Shape with_rows(Shape shape, std::int64_t rows) {
  shape.front() = rows;
  return shape;
}

Element first_batch(data::Iterator& iterator, const WaitLimit& limit) {
  const std::optional<Element> first = iterator.next(limit);
  if (!first) fail("the dataset has no elements. Pass one with at least one batch.");
  rows_of_batch(*first);
  return contiguous(*first);
}

}  // namespace

BatchStream::BatchStream(data::Dataset dataset, const WaitLimit& limit)
    : dataset_(std::move(dataset)),
      limit_(limit),
      iterator_(dataset_.iterator()),
      first_(first_batch(*iterator_, limit)) {}

bool BatchStream::is_live() const { return dataset_.stage().description.traits().is_live; }
bool BatchStream::has_generator() const { return dataset_.stage().description.traits().has_generator; }

bool BatchStream::is_endless() const { return dataset_.stage().description.traits().is_endless; }

void BatchStream::begin_run(WaitLimit limit) {
  const std::lock_guard lock(mutex_);
  limit_ = std::move(limit);
  if (start_ == 0 && steps_read_ == 0) return;
  release_before(is_live() ? steps_read_ : start_);
  start_ = epoch_before_start_ = steps_read_ = 0;
  progress_ = {};
  if (!is_live()) {
    held_.clear();
    position_.clear();
    iterator_.reset();
  }
  for (Held& held : held_) {
    held.place = {0, progress_.examples, held.place.rows};
    progress_.examples += held.place.rows;
  }
}

data::Source<Arrays> BatchStream::first_rows() const {
  data::Source<Arrays> rows = array_source(first_.as<Arrays>(), std::vector<std::string>(first_.size()));
  rows.fingerprint =
      fmt::format("{} in each step from {}", is_live() ? "any" : rows.fingerprint + " first and others",
                  dataset_.stage().description.text());
  return rows;
}

std::optional<Element> BatchStream::next_in_pass() {
  if (std::exchange(first_is_due_, false)) return first_;
  if (!iterator_) {
    const std::string position = std::exchange(position_, "");
    data::Iterator opened =
        position.empty() ? dataset_.iterator(progress_.epoch) : dataset_.restore(position, limit_);
    for (std::int64_t i = 0; position.empty() && !is_live() && i < progress_.batches_in_epoch; ++i) {
      if (!opened.next(limit_))
        fail("the dataset has fewer batches than the run has taken from it. Give it the same data.");
    }
    iterator_.emplace(std::move(opened));
    is_from_position_ = !position.empty();
  }
  const Outcome outcome = Outcome::of([&] { return iterator_->next(limit_); });
  // An error takes the place of its batch, which a step that is tried again must not pass over.
  if (outcome.error && !is_live()) iterator_.reset();
  // A position holds the errors that were read ahead, whose cause may have been mended since.
  if (outcome.error && is_from_position_ && !outcome.interrupted()) return next_in_pass();
  return Outcome(outcome).unwrap();
}

bool BatchStream::read_one(std::int64_t epochs) {
  std::optional<Element> batch = next_in_pass();
  if (!batch && progress_.batches_in_epoch > 0 && (epochs == 0 || progress_.epoch + 1 < epochs)) {
    progress_ = {progress_.epoch + 1, 0, progress_.examples};
    iterator_.reset();
    batch = next_in_pass();
  }
  if (!batch) return false;
  try {
    check_alike("the dataset", first_, *batch);
    held_.push_back({contiguous(*batch), {progress_.epoch, progress_.examples, rows_of_batch(*batch)}});
  } catch (const InvalidArgument&) {
    if (!is_live()) iterator_.reset();
    throw;
  }
  ++progress_.batches_in_epoch;
  progress_.examples += held_.back().place.rows;
  return true;
}

bool BatchStream::fetch(std::int64_t step, std::int64_t epochs) {
  const std::lock_guard lock(mutex_);
  if (step < start_) fail<Error>("the batch of step {} is no longer held.", step + 1);
  while (end() <= step) {
    if (!read_one(epochs)) return false;
  }
  return epochs == 0 || held_[step - start_].place.epoch < epochs;
}

BatchStream::Held BatchStream::held_at(std::int64_t step) {
  const std::lock_guard lock(mutex_);
  if (!fetch(step, 0))
    fail<OutOfRange>("the dataset has ended after {} batches. Give it more, or ask for fewer steps.", end());
  return held_[step - start_];
}

BatchStream::Place BatchStream::place(std::int64_t step) { return held_at(step).place; }

Arrays BatchStream::read(std::int64_t step, std::int64_t first_row, std::int64_t rows) {
  const Held held = held_at(step);
  if (const std::lock_guard lock(mutex_); steps_read_ <= step) steps_read_ = step + 1;
  Arrays leaves;
  for (const data::Value& value : held.batch.values()) {
    const auto& whole = std::get<Array>(value);
    const std::size_t each = whole.nbytes() / held.place.rows;
    leaves.push_back(
        Array::from_bytes(whole.dtype(), with_rows(whole.shape(), rows),
                          bytes_in(contents(whole), whole).subspan(first_row * each, rows * each)));
  }
  return leaves;
}

std::int64_t BatchStream::epoch(std::int64_t step) {
  const std::lock_guard lock(mutex_);
  return step == start_ - 1 ? epoch_before_start_ : place(step).epoch;
}

std::int64_t BatchStream::examples_before(std::int64_t step) {
  const std::lock_guard lock(mutex_);
  if (step > end()) std::ignore = place(step - 1);
  return step == end() ? progress_.examples : place(step).examples_before;
}

void BatchStream::release_before(std::int64_t step) {
  const std::lock_guard lock(mutex_);
  for (; start_ < step; ++start_) {
    epoch_before_start_ = place(start_).epoch;
    held_.pop_front();
  }
}

std::string BatchStream::checksum(std::int64_t step) { return checksum_of_batch(held_at(step).batch); }

void BatchStream::archive(Archive& archive, Held& held) {
  archive.field(held.batch);
  archive.field(held.place.epoch);
  archive.field(held.place.examples_before);
  if (!archive.reading()) return;
  held.batch = contiguous(held.batch);
  held.place.rows = rows_of_batch(held.batch);
}

std::string BatchStream::pack(std::int64_t step) {
  Held held = held_at(step);
  Archive packed(limit_);
  archive(packed, held);
  return packed.finish();
}

void BatchStream::adopt(std::int64_t step, std::string_view packed) {
  const std::lock_guard lock(mutex_);
  Archive unpacked(packed, limit_);
  Held held;
  archive(unpacked, held);
  held_.resize(step - start_);
  held_.push_back(held);
  progress_.examples = held.place.examples_before + held.place.rows;
}

bool BatchStream::stands_at(std::int64_t step) const {
  const std::lock_guard lock(mutex_);
  return start_ <= step && step <= end();
}

std::string BatchStream::save(std::int64_t step) {
  const std::lock_guard lock(mutex_);
  release_before(step);
  // The iterator is past the first batch, so a position goes with that.
  if (first_is_due_ && !is_live()) read_one(0);
  std::string position = position_;
  try {
    // A checkpoint does not wait for a function that is blocked, as after Ctrl-C.
    if (iterator_ && !is_live()) position = iterator_->save({std::chrono::seconds(2)});
  } catch (const DeadlineExceeded&) {
    position.clear();
  }
  Archive saved(limit_);
  std::int64_t count = std::ssize(held_);
  for (std::int64_t* number : {&start_, &epoch_before_start_, &progress_.epoch, &progress_.batches_in_epoch,
                               &progress_.examples, &count})
    saved.field(*number);
  for (Held& held : held_) archive(saved, held);
  saved.field(position);
  return saved.finish();
}

void BatchStream::restore(std::string_view saved) {
  const std::lock_guard lock(mutex_);
  Archive stored(saved, limit_);
  std::int64_t count = 0;
  for (std::int64_t* number : {&start_, &epoch_before_start_, &progress_.epoch, &progress_.batches_in_epoch,
                               &progress_.examples, &count})
    stored.field(*number);
  for (held_.clear(); std::ssize(held_) < count;) archive(stored, held_.emplace_back());
  stored.field(position_);
  // What a live stream has taken from its queue is still to be trained on.
  if (is_live()) return;
  first_is_due_ = false;
  iterator_.reset();
}

std::pair<data::Source<Arrays>, Element> collect_rows(const data::Dataset& dataset, const WaitLimit& limit) {
  if (dataset.stage().description.traits().is_endless)
    fail("the dataset repeats for ever, so not all of it can be scored. Leave out `repeat`, or add `take`.");
  data::Iterator iterator = dataset.iterator();
  const Element first = first_batch(iterator, limit);
  const auto stores = std::make_shared<std::deque<RowStore>>();
  for (std::size_t leaf = 0; leaf < first.size(); ++leaf) {
    if (first.array(leaf).size() == 0)
      fail("the dataset gives {}, which has an empty array. Leave that out.", to_string(first));
    stores->emplace_back(first.array(leaf).nbytes() / rows_of_batch(first));
  }
  for (std::optional<Element> batch = first; batch; batch = iterator.next(limit)) {
    check_alike("the dataset", first, *batch);
    const std::int64_t rows = rows_of_batch(*batch);
    const Element whole = contiguous(*batch);
    for (std::size_t leaf = 0; leaf < whole.size(); ++leaf) {
      const Array& array = whole.array(leaf);
      if (array.shape() != with_rows(first.array(leaf).shape(), rows))
        fail("the dataset gives {} and then {}. To score it, pad all batches to one shape.", to_string(first),
             to_string(whole));
      (*stores)[leaf].append(bytes_in(contents(array), array));
    }
  }
  Checksum checksum;
  for (const RowStore& store : *stores) checksum.add_text(store.fingerprint());
  const auto read = [stores, first](data::Indices indices) {
    Arrays leaves;
    for (const RowStore& store : *stores) {
      const Array& like = first.array(leaves.size());
      leaves.push_back(Array::build(like.dtype(), with_rows(like.shape(), std::ssize(indices)),
                                    [&](std::span<std::byte> bytes) { store.read(indices, bytes); }));
    }
    return leaves;
  };
  return {{stores->front().rows(), read, checksum.hex(), stores->front().block()}, first};
}

}  // namespace shoal::detail
