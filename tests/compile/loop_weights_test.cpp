// Weights that are packed once before a scan, against the loop as it was written.

#include <regex>

#include <gtest/gtest.h>

#include "shoal/core.h"
#include "support/checks.h"
#include "transforms/helpers.h"

namespace shoal {
namespace {

using Product = std::function<Array(const Array& state, const Array& weight)>;

Array draw(int seed, const Shape& shape) { return 0.1 * test::noise(shape, seed); }

/// These programs have no other product of three axes.
int products_on_panels(const std::string& program) {
  const std::regex product(R"(matmul.*f32\[\d+,\d+,\d+\])");
  return static_cast<int>(std::distance(std::sregex_iterator(program.begin(), program.end(), product), {}));
}

/// The outputs of a recurrent layer. The axes of `xs` are steps, rows and features.
Array recur(const Product& product, const Array& weight, const Array& xs) {
  const auto step = [&](const Array& state, const Array& x) {
    const Array next = tanh(product(state, weight) + x);
    return std::pair{next, next};
  };
  return scan(step, xs[0], xs).second;
}

/// Checks the compiled layer and its gradients bit for bit, and counts their products on panels.
int packed_in_both_passes(const Shape& shape, const Product& product) {
  const auto passes = [&](const Array& weight, const Array& xs) {
    const auto [ys, pullback] =
        vjp([&](const Array& w, const Array& x) { return recur(product, w, x); }, weight, xs);
    return tree_leaves(std::pair{ys, pullback(xs)});
  };
  const Array weight = draw(0, {shape[2], shape[2]});
  const Array xs = draw(1, shape);
  const auto compiled = jit(passes);
  const Arrays actual = compiled(weight, xs);
  const Arrays expected = passes(weight, xs);
  for (std::size_t i = 0; i < expected.size(); ++i) EXPECT_TRUE(test::same_bits(actual[i], expected[i])) << i;
  return products_on_panels(compiled.program_text(weight, xs));
}

int packed_in_forward_pass(const Shape& shape, const Product& product) {
  const auto layer = jit([&](const Array& weight, const Array& xs) { return recur(product, weight, xs); });
  return products_on_panels(layer.program_text(zeros({shape[2], shape[2]}), zeros(shape)));
}

Array plain(const Array& state, const Array& weight) { return matmul(state, weight); }

TEST(LoopWeights, ChangeNoBitOfEitherPass) {
  EXPECT_EQ(packed_in_both_passes({9, 16, 256}, plain), 2);
  // The last panel is not full, and the sum is cut into two runs.
  EXPECT_EQ(packed_in_both_passes({8, 3, 333}, plain), 2);
}

TEST(LoopWeights, MayBeViewsOrConstants) {
  const Array constant = draw(2, {256, 256});
  const std::vector<Product> products{
      [](const Array& state, const Array& weight) { return matmul(state, transpose(weight)); },
      [&](const Array& state, const Array& weight) { return matmul(state * weight[0], constant); },
  };
  for (const Product& product : products) EXPECT_EQ(packed_in_both_passes({9, 5, 256}, product), 2);
}

TEST(LoopWeights, AreFoundInsideRematAndRepeatedProductsStayMerged) {
  EXPECT_GE(packed_in_both_passes({9, 5, 256}, remat(plain)), 2);
  const auto twice = [](const Array& state, const Array& weight) {
    return matmul(state, transpose(weight)) * matmul(state, transpose(weight));
  };
  EXPECT_EQ(packed_in_forward_pass({9, 5, 256}, twice), 1);
}

TEST(LoopWeights, StayAsTheyLieIfEachStepHasItsOwn) {
  const auto layers = jit([](const Array& x, const Array& weights) {
    const auto layer = [](const Array& h, const Array& weight) { return std::pair{matmul(h, weight), h}; };
    return scan(layer, x, weights).first;
  });
  EXPECT_EQ(products_on_panels(layers.program_text(zeros({16, 256}), zeros({9, 256, 256}))), 0);
}

TEST(LoopWeights, ShareOneLimitOfMemory) {
  // Each operand has 25 MiB.
  const auto both_ways = [](const Array& state, const Array& weight) {
    return matmul(matmul(state, weight), transpose(weight));
  };
  EXPECT_EQ(packed_in_forward_pass({9, 4, 2560}, both_ways), 1);
}

TEST(LoopWeights, StayAsTheyLieIfPackingWouldNotPay) {
  // Few steps, few rows, little depth for the rows, many rows, and a weight of 36 MiB.
  for (const Shape& shape :
       std::vector<Shape>{{2, 16, 256}, {9, 2, 256}, {9, 100, 256}, {9, 300, 1200}, {9, 4, 3072}})
    EXPECT_EQ(packed_in_forward_pass(shape, plain), 0) << to_string(shape);
}

TEST(LoopWeights, AnEffectOnTheWeightStillHappensInEveryStep) {
  int visits = 0;
  const auto visited = test::probe([&](std::span<const float>) { ++visits; });
  const auto product = [&](const Array& state, const Array& weight) {
    return matmul(matmul(state, weight), visited(weight));
  };
  EXPECT_EQ(packed_in_forward_pass({9, 16, 256}, product), 1);
  jit([&](const Array& w, const Array& xs) { return recur(product, w, xs); })(draw(0, {256, 256}),
                                                                              draw(1, {9, 16, 256}));
  EXPECT_EQ(visits, 9);
}

}  // namespace
}  // namespace shoal
