// Pooling before the ReLU, against the ops one by one.

#include <limits>

#include <gmock/gmock.h>

#include "shoal/core.h"
#include "support/checks.h"

namespace shoal {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;
using Layer = std::function<Array(const Array& x, const Array& bias)>;

/// Checks the compiled layer and its gradients, and gives the text of their program.
std::string compiled_like_eager(const Layer& layer, DType dtype = DType::f32) {
  // Few distinct values make ties, and windows with nothing above zero.
  const auto draw = [&](int seed, const Shape& shape) {
    return astype(random::randint(random::key(seed), shape, -3, 2), dtype);
  };
  const Array marked = random::bernoulli(random::key(0), 0.01, {3, 7, 8, 19});
  const Array images = where(marked, std::numeric_limits<double>::quiet_NaN(), draw(1, marked.shape()));
  const Array biases = draw(2, {19});
  const Array seeds = astype(random::normal(random::key(3), layer(images, biases).shape()), dtype);
  const auto passes = [&](const Array& x, const Array& bias) {
    const auto [y, pullback] = vjp(layer, x, bias);
    return tree_leaves(std::pair{y, pullback(seeds)});
  };
  const auto compiled = jit(passes);
  const Arrays actual = compiled(images, biases);
  const Arrays expected = passes(images, biases);
  for (std::size_t i = 0; i < expected.size(); ++i)
    EXPECT_TRUE(test::all_close(actual[i], expected[i], 0)) << i;
  return compiled.program_text(images, biases);
}

Layer rectified_pool(const PoolOptions& options) {
  return [=](const Array& x, const Array& bias) { return max_pool(relu(x + bias), options); };
}

TEST(EarlyPooling, ChangesNoValueOfEitherPass) {
  const std::vector<Layer> layers{
      rectified_pool({}),
      rectified_pool({.window = {3}, .stride = {2, 1}, .padding = Padding::same()}),
      rectified_pool({.window = {1, 2}, .stride = {3}}),
      [](const Array& x, const Array& bias) { return max_pool(relu(bias + x)); },
      [](const Array& x, const Array& bias) { return max_pool(relu(x * bias)); },
      [](const Array& x, const Array& bias) { return max_pool(relu(x + x[0] + bias[0])); },
      remat(rectified_pool({})),
  };
  for (const Layer& layer : layers) {
    const std::string program = compiled_like_eager(layer);
    EXPECT_THAT(program, HasSubstr("max_unpool"));
    EXPECT_THAT(program, Not(HasSubstr("max_pool_grad")));
    EXPECT_THAT(program, Not(HasSubstr("max_pool{")));
  }
}

TEST(EarlyPooling, LeavesOtherPoolsAlone) {
  const auto read_twice = [](const Array& x, const Array& bias) {
    const Array rectified = relu(x + bias);
    return max_pool(rectified) + avg_pool(rectified);
  };
  EXPECT_THAT(compiled_like_eager(read_twice), HasSubstr("max_pool_grad"));
  EXPECT_THAT(compiled_like_eager(rectified_pool({.padding = Padding::of({{2, 0}, {0, 0}})})),
              HasSubstr("max_pool_grad"));
  EXPECT_THAT(compiled_like_eager(rectified_pool({}), DType::f64), Not(HasSubstr("max_unpool")));
}

}  // namespace
}  // namespace shoal
