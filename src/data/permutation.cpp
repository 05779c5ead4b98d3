#include "data/permutation.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace shoal::detail {
namespace {

/// Narrower halves reach some orders far more often than others.
constexpr unsigned kMinHalfBits = 3;

constexpr std::int64_t kWindowBlocks = 256;

}  // namespace

std::uint64_t mix(std::uint64_t x) {
  x += 0x9e3779b97f4a7c15;
  x = (x ^ (x >> 30U)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27U)) * 0x94d049bb133111eb;
  return x ^ (x >> 31U);
}

Permutation::Permutation(std::int64_t size, std::uint64_t seed, std::int64_t epoch)
    : size_(static_cast<std::uint64_t>(size)),
      half_bits_(std::max(kMinHalfBits, static_cast<unsigned>(std::bit_width(size_ - 1) + 1) / 2)) {
  std::uint64_t state = mix(seed) + static_cast<std::uint64_t>(epoch);
  for (std::uint64_t& key : keys_) key = state = mix(state);
}

std::int64_t Permutation::operator[](std::int64_t position) const {
  const std::uint64_t mask = (std::uint64_t{1} << half_bits_) - 1;
  auto value = static_cast<std::uint64_t>(position);
  do {
    std::uint64_t left = value >> half_bits_;
    std::uint64_t right = value & mask;
    for (const std::uint64_t key : keys_) left = std::exchange(right, left ^ (mix(right ^ key) & mask));
    value = left << half_bits_ | right;
  } while (value >= size_);
  return static_cast<std::int64_t>(value);
}

BlockPermutation::BlockPermutation(std::int64_t size, std::int64_t block, std::uint64_t seed,
                                   std::int64_t epoch)
    : size_(size),
      block_(std::min(block, size)),
      window_seed_(mix(mix(~seed) + static_cast<std::uint64_t>(epoch))),
      blocks_(size / block_, seed, epoch) {}

std::int64_t BlockPermutation::operator[](std::int64_t position) const {
  const std::int64_t window = position / block_ / kWindowBlocks;
  const std::int64_t start = window * kWindowBlocks * block_;
  const Permutation within(std::min(kWindowBlocks * block_, size_ - start), window_seed_, window);
  const std::int64_t place = start + within[position - start];
  // A short last block stays last, so that all windows but one are equally long.
  if (place / block_ == size_ / block_) return place;
  return blocks_[place / block_] * block_ + place % block_;
}

}  // namespace shoal::detail
