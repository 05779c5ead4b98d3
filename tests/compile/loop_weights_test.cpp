// Weights that are packed once before a scan, against the loop as it was written.

#include <gmock/gmock.h>

#include "shoal/core.h"
#include "support/checks.h"
#include "transforms/helpers.h"

namespace shoal {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;
using Product = std::function<Array(const Array& state, const Array& weight)>;

Array draw(int seed, const Shape& shape) { return 0.1 * test::noise(shape, seed); }

/// Checks a compiled recurrent layer and its gradients bit for bit, and gives the text of their program.
/// `shape` is that of the layer's inputs: steps, rows and width.
std::string compiled_like_eager(const Shape& shape, const Product& product) {
  const auto layer = [&](const Array& weight, const Array& xs) {
    const auto step = [&](const Array& state, const Array& x) {
      const Array next = tanh(product(state, weight) + x);
      return std::pair{next, next};
    };
    return scan(step, xs[0], xs).second;
  };
  const auto passes = [&](const Array& weight, const Array& xs) {
    const auto [ys, pullback] = vjp(layer, weight, xs);
    return tree_leaves(std::pair{ys, pullback(xs)});
  };
  const Array weight = draw(0, {shape[2], shape[2]});
  const Array xs = draw(1, shape);
  const auto compiled = jit(passes);
  const Arrays actual = compiled(weight, xs);
  const Arrays expected = passes(weight, xs);
  for (std::size_t i = 0; i < expected.size(); ++i)
    EXPECT_TRUE(test::all_close(actual[i], expected[i], 0)) << i;
  return compiled.program_text(weight, xs);
}

Array plain(const Array& state, const Array& weight) { return matmul(state, weight); }

TEST(LoopWeights, ChangeNoBitOfEitherPass) {
  EXPECT_THAT(compiled_like_eager({9, 16, 128}, plain), HasSubstr("f32[2,128,64]"));
  // The last panel is not full, and the sum is cut into two runs.
  EXPECT_THAT(compiled_like_eager({8, 3, 333}, plain), HasSubstr("f32[6,333,64]"));
}

TEST(LoopWeights, MayBeConstantsOrFunctionsOfWeights) {
  const Array constant = draw(2, {128, 128});
  const std::vector<Product> products{
      [](const Array& state, const Array& weight) { return matmul(state, transpose(weight)); },
      [](const Array& state, const Array& weight) { return matmul(state, weight / max(abs(weight))); },
      [&](const Array& state, const Array& weight) { return matmul(state * weight[0], constant); },
  };
  for (const Product& product : products)
    EXPECT_THAT(compiled_like_eager({9, 5, 128}, product), HasSubstr("f32[2,128,64]"));
}

TEST(LoopWeights, StayAsTheyLieIfTheyChangeOrPackingWouldNotPay) {
  const auto changing = [](const Array& state, const Array& weight) {
    return matmul(state, weight + state[0]);
  };
  const auto in_panels = HasSubstr("f32[2,128,64]");
  EXPECT_THAT(compiled_like_eager({9, 16, 128}, changing), Not(in_panels));
  EXPECT_THAT(compiled_like_eager({2, 16, 128}, plain), Not(in_panels));
  EXPECT_THAT(compiled_like_eager({9, 2, 128}, plain), Not(in_panels));
  EXPECT_THAT(compiled_like_eager({9, 100, 128}, plain), Not(in_panels));
}

TEST(LoopWeights, AnEffectOnTheWeightStillHappensInEveryStep) {
  int visits = 0;
  const auto visited = test::probe([&](std::span<const float>) { ++visits; });
  const auto layer = jit([&](const Array& weight, const Array& xs) {
    const auto step = [&](const Array& state, const Array& x) {
      return std::pair{matmul(matmul(state, weight), visited(weight)) + x, x};
    };
    return scan(step, xs[0], xs).first;
  });
  const Array weight = draw(0, {128, 128});
  const Array xs = draw(1, {9, 16, 128});
  EXPECT_THAT(layer.program_text(weight, xs), HasSubstr("f32[2,128,64]"));
  layer(weight, xs);
  EXPECT_EQ(visits, 9);
}

}  // namespace
}  // namespace shoal
