#include "step/batches.h"

#include <algorithm>

#include "data/permutation.h"
#include "shoal/detail/batch_stream.h"
#include "step/objective.h"

namespace shoal::detail {

std::int64_t Batches::per_epoch() const { return (source_.size - 1) / batch_ + 1; }

std::int64_t Batches::epoch(std::int64_t step) const {
  return stream_ ? stream_->epoch(step) : step / per_epoch();
}

std::int64_t Batches::length(std::int64_t step) const {
  return stream_ ? stream_->place(step).rows : std::min(batch_, source_.size - start(step));
}

std::int64_t Batches::examples_before(std::int64_t step) const {
  return stream_ ? stream_->examples_before(step) : epoch(step) * source_.size + start(step);
}

Arrays Batches::read(std::int64_t step, RowRange rows) const {
  if (stream_) return stream_->read(step, rows.begin, rows.end - rows.begin);
  std::vector<std::int64_t> indices(static_cast<std::size_t>(rows.end - rows.begin));
  const auto pick = [&](const auto& order) {
    std::ranges::generate(indices,
                          [&, position = start(step) + rows.begin]() mutable { return order[position++]; });
  };
  source_.block > 0 ? pick(BlockPermutation(source_.size, source_.block, seed_, epoch(step)))
                    : pick(Permutation(source_.size, seed_, epoch(step)));
  if (!source_.draw) return read_examples(source_, indices);
  // Sets the seeds of examples apart from the keys of the permutations.
  constexpr std::uint64_t kAugmentationStream = 0x6175676d;
  const std::uint64_t of_step = mix(mix(seed_ ^ kAugmentationStream) + static_cast<std::uint64_t>(step));
  std::vector<std::uint64_t> seeds;
  for (const std::int64_t index : indices) seeds.push_back(mix(of_step + static_cast<std::uint64_t>(index)));
  return read_examples(source_, indices, seeds);
}

Arrays Batches::read_like_first() const {
  return stream_ ? read_rows(source_, {0, first_length()}) : read(0, {0, first_length()});
}

}  // namespace shoal::detail
