// Shapes that take several blocks and several passes, which the op table's do not.

#include "gpu/helpers.h"
#include "ops/table.h"
#include "shoal/precision.h"

namespace shoal::test {
namespace {

TEST(Kernels, FusedLoopsReadViewsAcrossBlocks) {
  const auto mixed = [](In x) {
    const Array y = flip(swapaxes(x[0], 0, 2), 1) * x[1] + x[2];
    return Arrays{y, y > 0};
  };
  EXPECT_TRUE(agrees_with_cpu(mixed, {drawn_array({13, 17, 19}), drawn_array({17, 1}, 1), drawn_array({}, 2)},
                              Accuracy::exact));
}

TEST(Kernels, ReductionsTakeSeveralPasses) {
  for (const Shape& shape : {Shape{2, 70001, 1}, Shape{2, 4200, 3}, Shape{5, 33, 1}, Shape{1, 2049, 1}}) {
    const auto reduce = [](In x) {
      return Arrays{sum(x[0], 1), max(x[0], 1), argmin(x[0], 1), cumsum(x[0], 1)};
    };
    EXPECT_TRUE(agrees_with_cpu(reduce, {drawn_array(shape, 0, DType::i32, -1e5, 1e5)}, Accuracy::exact))
        << to_string(shape);
    EXPECT_TRUE(agrees_with_cpu(reduce, {drawn_array(shape, 0, DType::f32, 0, 1)}, Accuracy::summed))
        << to_string(shape);
  }
}

TEST(Kernels, SortingIsStableOverLongRows) {
  const auto order = [](In x) { return Arrays{argsort(x[0]), top_k(x[0], 70).indices}; };
  EXPECT_TRUE(agrees_with_cpu(order, {drawn_array({3, 1001}, 0, DType::i32, 0, 40)}, Accuracy::exact));
}

TEST(Kernels, AnEmbeddingGradientHasTheBitsOfTheCpu) {
  const auto scatter = [](In x) { return Arrays{scatter_add(x[0], x[1], x[2])}; };
  const Arrays inputs{drawn_array({20, 40}), drawn_array({700}, 1, DType::i32, -25, 25),
                      drawn_array({700, 40}, 2)};
  EXPECT_TRUE(agrees_with_cpu(scatter, inputs, Accuracy::exact));
}

TEST(Kernels, NormsAndTheLossHaveGradientsOverManyRows) {
  const auto loss = [](In x) {
    const Array normed = rms_norm(layer_norm(x[0], x[1], x[2]), x[3]);
    return sum(softmax_cross_entropy(normed, arange(150) % 100));
  };
  const Arrays inputs{drawn_array({150, 100}), drawn_array({100}, 1), drawn_array({100}, 2),
                      drawn_array({100}, 3)};
  EXPECT_TRUE(agrees_with_cpu([&](In x) { return grad(loss)(x); }, inputs, Accuracy::summed));
}

TEST(Kernels, RandomBitsAreThoseOfTheCpu) {
  const auto draw = [](In x) { return Arrays{random::bits(x[0], {3000}), random::split(x[0], 300)}; };
  EXPECT_TRUE(agrees_with_cpu(draw, {random::key(7)}, Accuracy::exact));
}

TEST(Kernels, ABiasJoinsItsProductAndOperandsAreRoundedOnce) {
  const auto layer = [](In x) { return sum(square(matmul(x[0], x[1]) + x[2])); };
  const Function gradient = [&](In x) { return grad(mixed_precision(layer))(x); };
  // Small whole numbers are exact in bf16, so the order of the sums does not show.
  Arrays inputs{drawn_array({2, 24, 16}), drawn_array({16, 8}, 1), drawn_array({8}, 2)};
  for (Array& x : inputs) x = round(x);
  EXPECT_TRUE(agrees_with_cpu(gradient, inputs, Accuracy::exact));
  const std::string program = jit(gradient).program_text(inputs);
  EXPECT_NE(program.find("bf16[16,8], input2: f32[8])"), std::string::npos) << program;
  EXPECT_EQ(program.find("matmul"), std::string::npos) << program;
}

TEST(Kernels, AProductOverALongOddAxisHasGradients) {
  const auto layer = [](In x) { return sum(matmul(x[0], transpose(x[1])) * x[2]); };
  Arrays inputs{drawn_array({8, 16}), drawn_array({1027, 16}, 1), drawn_array({8, 1027}, 2)};
  for (Array& x : inputs) x = round(x);
  EXPECT_TRUE(
      agrees_with_cpu([&](In x) { return grad(mixed_precision(layer))(x); }, inputs, Accuracy::exact));
}

TEST(Kernels, AttentionInMixedPrecisionIsCloseToF32) {
  const auto attend = [](In x) { return sum(square(attention(x[0], x[1], x[2], {.causal = true}))); };
  const auto rounded = jit(Function([&](In x) { return grad(mixed_precision(attend))(x); }));
  for (const auto& [queries, keys] : {std::pair{64, 64}, {37, 37}, {16, 80}}) {
    const Arrays inputs{drawn_array({2, queries, 2, 64}, 0, DType::f32, -1, 1),
                        drawn_array({2, keys, 2, 64}, 1, DType::f32, -1, 1),
                        drawn_array({2, keys, 2, 64}, 2, DType::f32, -1, 1)};
    const Arrays actual = rounded(inputs);
    const Arrays exact = grad(attend)(inputs);
    for (std::size_t i = 0; i < exact.size(); ++i)
      EXPECT_LT(distance(actual[i], exact[i]), 0.02 * distance(exact[i], 0)) << queries << " by " << keys;
    // On the simulator cuDNN declines, and the op is decomposed.
    if (queries == 64 && !is_simulated()) {
      EXPECT_NE(rounded.program_text(inputs).find("attention_grad"), std::string::npos);
    }
  }
}

}  // namespace
}  // namespace shoal::test
