#pragma once

#include <cstdint>

#include "shoal/evaluation.h"
#include "shoal/shard_sum.h"

namespace shoal::detail {

/// Which examples each step trains on. Steps count from 0. A source is shuffled anew for each epoch, whose
/// last batch is short. A stream gives its batches as they come.
class Batches {
 public:
  Batches(const Objective& objective, std::int64_t batch, std::uint64_t seed)
      : source_(objective.source), stream_(objective.stream), batch_(batch), seed_(seed) {}

  [[nodiscard]] std::int64_t batch() const { return batch_; }
  [[nodiscard]] std::uint64_t seed() const { return seed_; }
  /// Null for a source.
  [[nodiscard]] BatchStream* stream() const { return stream_.get(); }

  [[nodiscard]] std::int64_t epoch(std::int64_t step) const;
  [[nodiscard]] std::int64_t length(std::int64_t step) const;
  /// That of step 0, which a stream may no longer hold.
  [[nodiscard]] std::int64_t first_length() const { return std::min(batch_, source_.size); }
  [[nodiscard]] std::int64_t examples_before(std::int64_t step) const;

  /// The examples in `rows` of the step's batch.
  [[nodiscard]] Arrays read(std::int64_t step, RowRange rows) const;
  /// Examples with the types of the first batch.
  [[nodiscard]] Arrays read_like_first() const;

 private:
  [[nodiscard]] std::int64_t per_epoch() const;
  /// Where the step's batch starts in its epoch's order.
  [[nodiscard]] std::int64_t start(std::int64_t step) const { return step % per_epoch() * batch_; }

  data::Source<Arrays> source_;
  std::shared_ptr<BatchStream> stream_;
  std::int64_t batch_;
  std::uint64_t seed_;
};

}  // namespace shoal::detail
