#include "compile/arena.h"

#include <random>
#include <vector>

#include <gtest/gtest.h>

namespace shoal::detail {
namespace {

/// Gives `allocations` the offsets of an `Arena`, and returns its size.
std::size_t place_as_asked(std::vector<Allocation>& allocations, std::size_t steps) {
  Arena arena;
  for (std::size_t step = 0; step < steps; ++step) {
    for (Allocation& each : allocations) {
      if (each.first_step == step) each.offset = arena.take(each.bytes);
    }
    for (const Allocation& each : allocations) {
      if (each.last_step == step) arena.give_back(each.offset, each.bytes);
    }
  }
  return arena.size();
}

TEST(Repack, MovesASmallBlockOutOfTheWayOfALargeOne) {
  std::vector<Allocation> allocations{{6400, 0, 1, 0}, {64, 1, 3, 0}, {7040, 2, 3, 0}};
  const std::size_t size = place_as_asked(allocations, 4);
  EXPECT_EQ(size, 6400 + 64 + 7040);
  EXPECT_EQ(repack(allocations, size), 7040 + 64);
}

TEST(Repack, NeverOverlapsWhatIsInUseTogether) {
  constexpr std::size_t kSteps = 40;
  int smaller = 0;
  for (std::uint32_t seed = 0; seed < 100; ++seed) {
    std::mt19937 draw(seed);
    std::vector<Allocation> allocations(60);
    for (Allocation& each : allocations) {
      const std::size_t first = draw() % kSteps;
      each = {1 + draw() % 10'000, first, std::min(first + draw() % 8, kSteps - 1), 0};
    }
    const std::size_t before = place_as_asked(allocations, kSteps);
    const std::size_t size = repack(allocations, before);
    ASSERT_LE(size, before);
    smaller += size < before ? 1 : 0;
    for (const Allocation& a : allocations) {
      ASSERT_EQ(a.offset % 64, 0);
      ASSERT_LE(a.offset + a.bytes, size);
      for (const Allocation& b : allocations) {
        if (&a == &b || a.last_step < b.first_step || b.last_step < a.first_step) continue;
        ASSERT_TRUE(a.offset + a.bytes <= b.offset || b.offset + b.bytes <= a.offset) << seed;
      }
    }
  }
  EXPECT_GT(smaller, 50);
}

}  // namespace
}  // namespace shoal::detail
