#pragma once

#include <array>
#include <cstdint>

namespace shoal::detail {

/// The order of `size` examples in one epoch, readable at any position in constant time and memory.
///
/// It is a Feistel network on the next power of four, applied again until the value is in range. A text has
/// an example at every character, so a shuffled table would outweigh the data and delay every resume.
/// Runs resume into this order: changing it needs a new checkpoint version.
class Permutation {
 public:
  Permutation(std::int64_t size, std::uint64_t seed, std::int64_t epoch);

  /// The example at `position`, which is in [0, size).
  [[nodiscard]] std::int64_t operator[](std::int64_t position) const;

 private:
  static constexpr int kRounds = 8;

  std::uint64_t size_;
  unsigned half_bits_;
  std::array<std::uint64_t, kRounds> keys_{};
};

/// A Permutation that keeps to a few blocks of consecutive examples at a time: see `Source::block`.
class BlockPermutation {
 public:
  BlockPermutation(std::int64_t size, std::int64_t block, std::uint64_t seed, std::int64_t epoch);

  [[nodiscard]] std::int64_t operator[](std::int64_t position) const;

 private:
  std::int64_t size_, block_;
  std::uint64_t window_seed_;
  Permutation blocks_;
};

/// One step of SplitMix64, for random numbers that are the same with every standard library.
std::uint64_t mix(std::uint64_t x);

}  // namespace shoal::detail
