// Shapes that take several blocks and several passes, which the op table's do not.

#include <gmock/gmock.h>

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
  for (const Shape& shape : {Shape{3, 101}, Shape{1, 2100}})
    EXPECT_TRUE(agrees_with_cpu(order, {drawn_array(shape, 0, DType::i32, 0, 40)}, Accuracy::exact));
  EXPECT_TRUE(agrees_with_cpu([](In x) { return Arrays{argsort(x[0])}; },
                              {drawn_array({220, 150}, 0, DType::i32, 0, 40)}, Accuracy::exact));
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
  const auto layer = [](In x) { return sum((matmul(x[0], x[1]) + x[2]) * x[3]); };
  const Function gradient = [&](In x) { return grad(mixed_precision(layer))(x); };
  // Whole numbers up to 256 are exact in bf16, so neither rounding nor the order of the sums shows.
  Arrays inputs{drawn_array({2, 24, 16}), drawn_array({16, 8}, 1), drawn_array({8}, 2),
                drawn_array({2, 24, 8}, 3, DType::f32, 0.6, 3)};
  for (Array& x : inputs) x = round(x);
  EXPECT_TRUE(agrees_with_cpu(gradient, inputs, Accuracy::exact));
  const std::string program = jit(gradient).program_text(inputs);
  EXPECT_THAT(program, ::testing::ContainsRegex(R"(bf16\[16,8\], [a-z0-9+]*: bf16\[8\]\))"));
  EXPECT_EQ(program.find("matmul"), std::string::npos) << program;
}

TEST(Kernels, AProductOverALongOddAxisHasGradientsAndOnlyTheWeightsIsNotRounded) {
  const auto layer = [](In x) { return sum(matmul(x[0], transpose(x[1])) * x[2]); };
  Arrays inputs{drawn_array({8, 16}, 0, DType::f32, 1, 20), drawn_array({1027, 16}, 1),
                drawn_array({8, 1027}, 2, DType::f32, 1, 20)};
  for (Array& x : inputs) x = round(x);
  Arrays expected = grad(layer)(inputs);
  for (const int i : {0, 2}) expected[i] = astype(astype(expected[i], DType::bf16), DType::f32);
  const Arrays actual = run_on(gpu(), [&](In x) { return grad(mixed_precision(layer))(x); }, inputs);
  for (std::size_t i = 0; i < expected.size(); ++i) EXPECT_TRUE(all_close(actual[i], expected[i], 0)) << i;
}

/// The value and the gradients in mixed precision on the GPU are near those in f32 on the CPU. Gives the
/// program.
std::string expect_near_f32(Array (*loss)(In), const Arrays& inputs) {
  const auto rounded =
      jit(Function([&](In x) { return tree_leaves(value_and_grad(mixed_precision(loss))(x)); }));
  const Arrays actual = device_get(rounded(inputs));
  const Arrays exact = run_on(cpu(), [&](In x) { return tree_leaves(value_and_grad(loss)(x)); }, inputs);
  for (std::size_t i = 0; i < exact.size(); ++i)
    EXPECT_LT(distance(actual[i], exact[i]), 0.02 * distance(exact[i], 0)) << "result " << i;
  return rounded.program_text(inputs);
}

TEST(Kernels, TheLossAndItsGradientAreOnePassOverPaddedLogits) {
  const auto loss = [](In x) {
    const Array labels = reshape(arange(6) * 205 + 1, {2, 3});
    return mean(softmax_cross_entropy(matmul(x[0], transpose(x[1])) + x[2], labels));
  };
  for (const std::int64_t classes : {1027, 9001}) {
    const std::string program =
        expect_near_f32(loss, {drawn_array({2, 3, 16}, 0, DType::f32, -1, 1),
                               drawn_array({classes, 16}, 1, DType::f32, -1, 1), drawn_array({classes}, 2)});
    EXPECT_EQ(program.find("cross_entropy"), program.rfind("cross_entropy")) << program;
    EXPECT_EQ(program.find("f32[" + std::to_string(6 * classes) + "]"), std::string::npos) << program;
  }
}

TEST(Kernels, ALossThatItsOwnCotangentDependsOnHasGradients) {
  const auto loss = [](In x) { return sum(square(softmax_cross_entropy(x[0] * 2, arange(5) * 100))); };
  for (const std::int64_t classes : {401, 604, 8200})
    EXPECT_TRUE(
        agrees_with_cpu([&](In x) { return grad(loss)(x); }, {drawn_array({5, classes})}, Accuracy::summed));
}

TEST(Kernels, ConvolutionsRunInBf16) {
  const auto loss = [](In x) { return sum(square(conv2d(tanh(x[0]), x[1], {.padding = Padding::same()}))); };
  const std::string program =
      expect_near_f32(loss, {drawn_array({2, 6, 6, 3}), drawn_array({3, 3, 3, 8}, 1)});
  for (const char* result : {R"(bf16\[2,6,6,8\] = conv\{)", R"(bf16\[2,6,6,3\] = conv_input_grad)",
                             R"(bf16\[3,3,3,8\] = conv_weight_grad)"})
    EXPECT_THAT(program, ::testing::ContainsRegex(result));
}

TEST(Kernels, AttentionReadsAndWritesTheHeadsOfOneProductWhereTheyLie) {
  const auto loss = [](In x) {
    const Arrays parts = split(reshape(matmul(x[0], x[1]), {2, 64, 6, 64}), 3, 2);
    return sum(square(attention(parts[0], parts[1], parts[2], {.causal = true})));
  };
  const std::string program = expect_near_f32(
      loss, {drawn_array({2, 64, 8}, 0, DType::f32, -1, 1), drawn_array({8, 384}, 1, DType::f32, -0.5, 0.5)});
  if (is_simulated()) return;
  EXPECT_THAT(program, ::testing::AllOf(::testing::HasSubstr("attention_grad_joined"),
                                        ::testing::Not(::testing::HasSubstr("copy"))));
}

TEST(Kernels, PoolingComesBeforeTheRelu) {
  const auto loss = [](In x) {
    return sum(square(
        max_pool(relu(x[0] + x[1]), {.window = {3, 3}, .stride = {2, 2}, .padding = Padding::same()})));
  };
  const Function gradient = [&](In x) { return grad(loss)(x); };
  const Arrays inputs{round(drawn_array({2, 7, 9, 5})), round(drawn_array({5}, 1))};
  EXPECT_TRUE(agrees_with_cpu(gradient, inputs, Accuracy::summed));
  EXPECT_THAT(jit(gradient).program_text(inputs), ::testing::HasSubstr("max_unpool"));
}

TEST(Kernels, AttentionInMixedPrecisionIsCloseToF32) {
  const auto attend = [](In x) { return sum(square(attention(x[0], x[1], x[2], {.causal = true}))); };
  const auto rounded = jit(Function([&](In x) { return grad(mixed_precision(attend))(x); }));
  for (const auto& [queries, keys, heads] : {std::array{64, 64, 2}, {37, 37, 2}, {16, 80, 2}, {64, 64, 6}}) {
    const Arrays inputs{drawn_array({2, queries, heads, 64}, 0, DType::f32, -1, 1),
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
