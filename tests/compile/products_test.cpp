// The rewrite for matrix units. The CPU runs its result through decompositions.

#include "compile/products.h"

#include <algorithm>

#include "compile/simplify.h"
#include "ops/trace.h"
#include "shoal/core.h"
#include "shoal/precision.h"
#include "support/checks.h"

namespace shoal::detail {
namespace {

/// Claims a kernel for every op.
class MatrixUnits final : public Backend {
 public:
  [[nodiscard]] bool has_kernel(std::string_view /*op*/, const Attributes& /*attributes*/,
                                const Types& /*inputs*/) const override {
    return true;
  }
  [[nodiscard]] bool reads_strided(std::string_view /*op*/, std::size_t /*input*/,
                                   const Layout& /*layout*/) const override {
    return true;
  }
  [[nodiscard]] KernelPtr bind(const KernelSpec& /*spec*/) const override { return nullptr; }
  [[nodiscard]] std::unique_ptr<CommunicatorGroup> connect(const Shape& /*mesh*/) const override {
    return nullptr;
  }
  [[nodiscard]] bool uses_host_memory() const override { return true; }
};

class Products : public ::testing::Test {
 protected:
  /// Checks that the rewritten function gives what `function` does.
  void rewrite(const std::function<Arrays(const Arrays&)>& function, const std::vector<Shape>& shapes,
               double tolerance) {
    Arrays inputs;
    for (const Shape& shape : shapes) inputs.push_back(random::normal(random::key(inputs.size()), shape) / 2);
    graph_ = simplify(*trace(types_of(inputs), function).graph, MatrixUnits());
    const Arrays actual = replay(graph_, inputs);
    const Arrays expected = function(inputs);
    for (std::size_t i = 0; i < expected.size(); ++i)
      EXPECT_TRUE(test::all_close(actual[i], expected[i], tolerance));
  }

  /// The nodes of `op` whose first result has `dtype`.
  [[nodiscard]] std::int64_t count(std::string_view op, DType dtype = DType::f32) const {
    return std::ranges::count_if(graph_.nodes(), [&](const Node& node) {
      return node.op == op && graph_.type(node.outputs[0]).dtype == dtype;
    });
  }

  [[nodiscard]] std::int64_t biases() const {
    return std::ranges::count_if(
        graph_.nodes(), [](const Node& node) { return node.op == "product" && node.inputs.size() == 3; });
  }

 private:
  Graph graph_;
};

TEST_F(Products, BothPassesShareEachRoundedOperand) {
  const auto loss = [](const Arrays& x) { return sum(square(matmul(x[0], x[1]) + x[2])); };
  rewrite([&](const Arrays& x) { return grad(mixed_precision(loss))(x); }, {{2, 3, 4}, {4, 5}, {5}}, 0.02);
  // Only the gradient of the weights stays f32.
  EXPECT_EQ(count("product", DType::bf16), 2);
  EXPECT_EQ(count("product"), 1);
  // The input, the weights, the bias and the cotangent.
  EXPECT_EQ(count("cast", DType::bf16), 4);
  EXPECT_EQ(biases(), 1);
}

TEST_F(Products, ALongOddAxisIsPaddedOnceForBothPasses) {
  const auto loss = [](const Arrays& x) { return mean(square(matmul(x[0], transpose(x[1])) + x[2])) * 100; };
  rewrite([&](const Arrays& x) { return grad(mixed_precision(loss))(x); }, {{3, 4}, {1027, 4}, {1027}}, 0.02);
  // The weights, the bias and the cotangent.
  EXPECT_EQ(count("pad", DType::bf16), 3);
  EXPECT_EQ(biases(), 1);
}

TEST_F(Products, ABiasStaysApartIfTheProductIsReadAgainOrIsOfAnotherWidth) {
  const auto sums = [](const Arrays& x) {
    const Array shared = matmul(x[0], x[1]);
    return Arrays{shared + x[2], shared, reshape(matmul(x[0] * 2, x[1]), {6, 2}) + x[3]};
  };
  rewrite(sums, {{3, 5}, {5, 4}, {4}, {2}}, 1e-6);
  EXPECT_EQ(count("product"), 0);
}

TEST_F(Products, AttentionAndItsGradientAreIn16Bits) {
  const auto loss = [](const Arrays& x) {
    return sum(square(attention(x[0], x[1], x[2], {.causal = true})));
  };
  rewrite([&](const Arrays& x) { return grad(mixed_precision(loss))(x); },
          std::vector<Shape>(3, {1, 5, 2, 8}), 0.03);
  EXPECT_EQ(count("attention", DType::bf16), 1);
  EXPECT_EQ(count("attention_grad", DType::bf16), 1);
  // The query, the key, the value and the cotangent. The result is not rounded again.
  EXPECT_EQ(count("cast", DType::bf16), 4);
}

TEST_F(Products, AttentionWithFewerKeyHeadsRepeatsThem) {
  const auto loss = [](const Arrays& x) {
    return sum(square(attention(x[0], x[1], x[2], {.causal = true})));
  };
  rewrite([&](const Arrays& x) { return grad(mixed_precision(loss))(x); },
          {{2, 5, 6, 8}, {2, 5, 2, 8}, {2, 5, 2, 8}}, 0.03);
  EXPECT_EQ(count("attention_grad", DType::bf16), 1);
  // The keys and the values, once for both passes.
  EXPECT_EQ(count("broadcast", DType::bf16), 2);
}

TEST_F(Products, TheGradientsOfAttentionAreWrittenSideBySide) {
  const auto loss = [](const Arrays& x) {
    const Arrays parts = split(x[0], 3, 2);
    return sum(square(attention(parts[0], parts[1], parts[2])));
  };
  rewrite([&](const Arrays& x) { return grad(mixed_precision(loss))(x); }, {{1, 5, 6, 8}}, 0.03);
  EXPECT_EQ(count("attention_grad_joined", DType::bf16), 1);
  EXPECT_EQ(count("concatenate"), 0);
}

TEST_F(Products, TheLossTakesPaddedLogitsAndGivesTheirGradient) {
  const auto loss = [](const Arrays& x) {
    const Array losses =
        softmax_cross_entropy(matmul(x[0], transpose(x[1])), reshape(arange(6) * 205, {2, 3}));
    return sum(losses * tanh(stop_gradient(x[2])));
  };
  rewrite([&](const Arrays& x) { return tree_leaves(shoal::value_and_grad(mixed_precision(loss))(x)); },
          {{2, 3, 4}, {1027, 4}, {2, 3}}, 0.02);
  EXPECT_EQ(count("fused_cross_entropy"), 1);
  // Only the weights.
  EXPECT_EQ(count("pad", DType::bf16), 1);
  EXPECT_EQ(count("transpose"), 0);
}

TEST_F(Products, AGradientStaysApartFromALossThatItsCotangentNeeds) {
  const auto loss = [](const Arrays& x) { return sum(square(softmax_cross_entropy(x[0], arange(3)))); };
  rewrite([&](const Arrays& x) { return grad(loss)(x); }, {{3, 4}}, 1e-6);
  EXPECT_EQ(count("fused_cross_entropy"), 2);
}

}  // namespace
}  // namespace shoal::detail
