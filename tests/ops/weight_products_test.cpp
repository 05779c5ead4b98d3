// Products with weights of 16 bits, and those that `batch_invariant` marks.

#include <gmock/gmock.h>

#include "shoal/core.h"
#include "shoal/precision.h"
#include "support/checks.h"

namespace shoal::test {
namespace {

/// Calls `check(x, weights, product)` for thin and tall operands, in both layouts of the weights.
template <class Check>
void for_each_weight_product(DType dtype, const Check& check) {
  for (const Shape& sizes : {Shape{1, 3, 1}, Shape{5, 77, 35}, Shape{7, 300, 801}, Shape{16, 701, 130}}) {
    for (const bool is_transposed : {false, true}) {
      SCOPED_TRACE(to_string(sizes) + (is_transposed ? " transposed" : ""));
      const Shape stored = is_transposed ? Shape{sizes[2], sizes[1]} : Shape{sizes[1], sizes[2]};
      check(random::normal(random::key(0), {sizes[0], sizes[1]}),
            astype(random::normal(random::key(1), stored), dtype),
            [is_transposed](const Array& x, const Array& w) {
              return matmul(x, is_transposed ? transpose(w) : w);
            });
    }
  }
}

TEST(WeightProducts, WeightsOf16BitsGiveTheProductOfTheirValuesAndAreNeverWidenedWhole) {
  for (const DType dtype : {DType::bf16, DType::f16}) {
    for_each_weight_product(dtype, [](const Array& x, const Array& weights, const auto& product) {
      const auto both_ways = [&](const Array& rows, const Array& w) {
        return value_and_grad([&](const Array& own) { return mean(square(product(own, w))); })(rows);
      };
      const auto [value, gradient] = jit(both_ways)(x, weights);
      const auto [expected, expected_gradient] =
          both_ways(astype(x, DType::f64), astype(weights, DType::f64));
      EXPECT_TRUE(all_close(value, expected));
      EXPECT_TRUE(all_close(gradient, expected_gradient, 1e-4));
      EXPECT_THAT(jit(both_ways).program_text(x, weights), ::testing::Not(::testing::HasSubstr("cast")));
      EXPECT_TRUE(same_bits(jit(mixed_precision(product))(x, weights),
                            jit(mixed_precision(product))(x, astype(weights, DType::f32))));
    });
  }
}

TEST(WeightProducts, ABatchInvariantRowHasTheBitsThatItHasAloneOnOneThread) {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    for_each_weight_product(dtype, [](const Array& x, const Array& weights, const auto& product) {
      const Array together = jit(batch_invariant(product))(x, weights);
      EXPECT_TRUE(all_close(together, product(astype(x, DType::f64), astype(weights, DType::f64)), 1e-4));
      const auto alone = jit(batch_invariant(product), {.devices = {devices().front()}});
      for (std::int64_t row = 0; row < x.shape(0); ++row)
        EXPECT_TRUE(same_bits(alone(slice_in_dim(x, row, row + 1), weights)[0], together[row]));
    });
  }
}

}  // namespace
}  // namespace shoal::test
