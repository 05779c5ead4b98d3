#pragma once

#include <cstdint>
#include <deque>
#include <mutex>
#include <optional>
#include <string>

#include "shoal/data.h"
#include "shoal/dataset.h"

namespace shoal::detail {

class Archive;

/// A dataset of batches, as a Trainer reads it: one for each step, pass after pass. It holds the batches of
/// the steps that may still be asked for, so that any rows of those can be read, on any thread.
class BatchStream {
 public:
  /// Where a step's batch stands in the run.
  struct Place {
    std::int64_t epoch = 0, examples_before = 0, rows = 0;
  };

  /// Reads the first batch.
  BatchStream(data::Dataset dataset, const WaitLimit& limit);

  /// It shows how all batches are built.
  [[nodiscard]] const data::Element& first() const { return first_; }
  /// The rows of that batch, with a fingerprint that stands for the whole stream.
  [[nodiscard]] data::Source<Arrays> first_rows() const;
  /// Whether it takes from a queue, so that it cannot give an element twice, or in two processes.
  [[nodiscard]] bool is_live() const;
  [[nodiscard]] bool has_generator() const;
  [[nodiscard]] bool is_endless() const;

  /// Makes the next batch that of step 0, for a run whose waits `limit` bounds. A stream that repeats goes
  /// back to its start, and a live one keeps the batches that no step has read.
  void begin_run(WaitLimit limit);
  /// Reads on to the batch of `step`. False if the data or the first `epochs` end before it; 0 allows any
  /// number.
  bool fetch(std::int64_t step, std::int64_t epochs);
  /// These two fetch the batch, and throw if there is none.
  [[nodiscard]] Place place(std::int64_t step);
  [[nodiscard]] Arrays read(std::int64_t step, std::int64_t first_row, std::int64_t rows);
  // These two also know the ends of what is held: the step before it, and the step after it.
  [[nodiscard]] std::int64_t epoch(std::int64_t step);
  [[nodiscard]] std::int64_t examples_before(std::int64_t step);
  void release_before(std::int64_t step);

  // For the workers of a job, on a batch that has been fetched.
  [[nodiscard]] std::string checksum(std::int64_t step);
  [[nodiscard]] std::string pack(std::int64_t step);
  /// Takes what another worker has packed, in the place of reading.
  void adopt(std::int64_t step, std::string_view packed);

  /// Whether it can go on from `step` without going back.
  [[nodiscard]] bool stands_at(std::int64_t step) const;
  /// All that is needed to go on from `step`, in any process.
  [[nodiscard]] std::string save(std::int64_t step);
  void restore(std::string_view saved);

 private:
  struct Held {
    data::Element batch{};
    Place place{};
  };
  /// How far the dataset has been read.
  struct Progress {
    std::int64_t epoch = 0, batches_in_epoch = 0, examples = 0;
  };

  static void archive(Archive& archive, Held& held);
  [[nodiscard]] std::int64_t end() const { return start_ + std::ssize(held_); }
  std::optional<data::Element> next_in_pass();
  bool read_one(std::int64_t epochs);
  Held held_at(std::int64_t step);

  data::Dataset dataset_;
  WaitLimit limit_;
  /// Nothing after an error or a restore. It is then opened from `position_`, or read up to `progress_`.
  std::optional<data::Iterator> iterator_;
  std::string position_;
  bool is_from_position_ = false;
  data::Element first_;
  /// Whether `first_` has yet to be given to a step.
  bool first_is_due_ = true;
  Progress progress_;
  /// The batches of the steps from `start_` on.
  std::deque<Held> held_;
  std::int64_t start_ = 0, epoch_before_start_ = 0;
  /// One more than the last step that has read its rows.
  std::int64_t steps_read_ = 0;
  mutable std::recursive_mutex mutex_;
};

/// The rows of all batches of one pass, in a scratch file if they are many, and the first batch.
std::pair<data::Source<Arrays>, data::Element> collect_rows(const data::Dataset& dataset,
                                                            const WaitLimit& limit);

/// `like`'s paths over `leaves`, as a typed tree.
template <class Batch>
Batch batch_like(const data::Element& like, const Arrays& leaves) {
  return like.with_values({leaves.begin(), leaves.end()}).as<Batch>();
}

}  // namespace shoal::detail

namespace shoal::data {

/// Reads a dataset of batches to its end, and gives their rows as a source, such as one to validate on.
template <class Batch>
Source<Batch> from_dataset(const Dataset& batches, const WaitLimit& limit = {}) {
  auto [rows, first] = detail::collect_rows(batches, limit);
  return {rows.size,
          [like = std::move(first), read = std::move(rows.read)](Indices indices) {
            return detail::batch_like<Batch>(like, read(indices));
          },
          std::move(rows.fingerprint), rows.block};
}

}  // namespace shoal::data
