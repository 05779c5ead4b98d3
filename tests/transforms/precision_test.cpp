#include <gtest/gtest.h>

#include "shoal/core.h"

namespace shoal::test {
namespace {

Array draw(std::uint64_t seed, const Shape& shape) { return random::normal(random::key(seed), shape); }
Array rounded(const Array& x) { return astype(astype(x, DType::bf16), DType::f32); }
float distance(const Array& a, const Array& b) { return max(abs(a - b)).item<float>(); }

Array product(const Array& a, const Array& b) { return matmul(a, b); }

TEST(MixedPrecision, RoundsOperandsAndSumsInF32) {
  const Array a = draw(1, {9, 41});
  const Array b = draw(2, {41, 20});
  const Array result = jit(mixed_precision(&product))(a, b);
  EXPECT_EQ(result.dtype(), DType::f32);
  EXPECT_LT(distance(result, matmul(rounded(a), rounded(b))), 2e-5);
  EXPECT_GT(distance(result, matmul(a, b)), 1e-3);
}

TEST(MixedPrecision, RoundsInTheBackwardPassToo) {
  const Array a = draw(1, {9, 41});
  const Array b = draw(2, {41, 20});
  const Array g = draw(3, {9, 20});
  const auto [by_a, by_b] = vjp(mixed_precision(&product), a, b).second(g);
  EXPECT_LT(distance(by_a, matmul(rounded(g), transpose(rounded(b)))), 2e-5);
  EXPECT_LT(distance(by_b, matmul(transpose(rounded(a)), rounded(g))), 2e-5);
}

TEST(MixedPrecision, ReachesIntoLoopsAndSurvivesVmap) {
  const Array rows = draw(1, {3, 4, 5, 17});
  const Array b = draw(2, {17, 6});
  const auto each_step = [&](const Array& xs) {
    return scan([&](const Array& carry, const Array& x) { return std::pair{carry, matmul(x, b)}; }, Array(0),
                xs)
        .second;
  };
  EXPECT_LT(distance(vmap(mixed_precision(each_step))(rows), matmul(rounded(rows), rounded(b))), 2e-5);
}

TEST(MixedPrecision, LeavesOtherDtypesAlone) {
  const Array a = astype(draw(1, {3, 4}), DType::f64);
  EXPECT_EQ(distance(mixed_precision(&product)(a, transpose(a)), matmul(a, transpose(a))), 0);
}

TEST(MixedPrecision, RoundsAttentionWhereItRoundsConvolutions) {
  const Array x = random::normal(random::key(0), {1, 40, 2, 32});
  const auto attend = [](const Array& y) { return attention(y, y, y); };
  const auto convolve = [](const Array& y) { return conv2d(y, ones({1, 1, 32, 32})); };
  const auto is_rounded = [&](const auto& function) {
    return !same_bits(mixed_precision(function)(x), function(x));
  };
  EXPECT_EQ(is_rounded(attend), is_rounded(convolve));
}

}  // namespace
}  // namespace shoal::test
