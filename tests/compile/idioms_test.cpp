// Each rewrite is compared with the graph that it replaces, in values and in gradients.

#include "compile/idioms.h"

#include <functional>

#include "ops/trace.h"
#include "shoal/core.h"
#include "support/checks.h"

namespace shoal::detail {
namespace {

using Formula = std::function<Array(const Arrays&)>;

Arrays random_inputs(const std::vector<Shape>& shapes) {
  Arrays inputs;
  for (const Shape& shape : shapes) inputs.push_back(random::normal(random::key(inputs.size()), shape));
  return inputs;
}

/// Nothing is rewritten in f64.
Arrays gradients_in_f64(const Formula& formula, const Arrays& inputs, const Array& weights) {
  return grad([&](const Arrays& x) { return sum(formula(x) * weights); })(
      tree_map([](const Array& x) { return astype(x, DType::f64); }, inputs));
}

/// Whether `formula` becomes `op` with none of the functions that it was written with, or stays if `op` is
/// empty.
::testing::AssertionResult becomes(const std::string& op, const std::vector<Shape>& shapes,
                                   const Formula& formula) {
  const Arrays inputs = random_inputs(shapes);
  const GraphPtr rewritten =
      with_idioms_as_ops(*trace(types_of(inputs), [&](const Arrays& x) { return Arrays{formula(x)}; }).graph);
  const std::string text = rewritten ? to_string(*rewritten) : "";
  const auto has = [&](const std::string& name) {
    return text.find("= " + name + "{") != std::string::npos ||
           text.find("= " + name + "(") != std::string::npos;
  };
  if (op.empty() ? rewritten != nullptr
                 : !has(op) || std::ranges::any_of(
                                   std::array{"exp", "tanh", "erf", "erfc", "sigmoid", "rsqrt", "sqrt"}, has))
    return ::testing::AssertionFailure() << "the graph became:\n" << text;
  const Array plain = formula(inputs);
  if (rewritten) {
    if (auto same = test::all_close(replay(*rewritten, inputs)[0], plain, 2e-5); !same) return same;
  }
  const Array weights = random::normal(random::key(99), plain.shape());
  const Arrays slopes = grad([&](const Arrays& x) { return sum(formula(x) * weights); })(inputs);
  const Arrays expected = gradients_in_f64(formula, inputs, weights);
  for (std::size_t i = 0; i < slopes.size(); ++i) {
    if (auto same = test::all_close(slopes[i], expected[i], 1e-4); !same)
      return same << " in the gradient of input " << i;
  }
  return ::testing::AssertionSuccess();
}

TEST(Idioms, ActivationsInAnyOrder) {
  const auto of = [](const std::string& op, Array (*formula)(const Array&)) {
    return becomes(op, {{3, 50}, {50}}, [=](const Arrays& x) { return formula(x[0] * 2 + x[1]) * x[0]; });
  };
  EXPECT_TRUE(of("gelu", [](const Array& x) {
    return 0.5 * x * (1 + tanh(0.7978845608 * (x + 0.044715 * pow(x, 3.0))));
  }));
  EXPECT_TRUE(of("gelu", [](const Array& x) {
    return x * ((tanh(x * 0.7978845608 * (1 + 0.044715 * x * x)) + 1) / 2);
  }));
  EXPECT_TRUE(of("exact_gelu", [](const Array& x) { return x * 0.5 * (1 + erf(x / std::sqrt(2.0))); }));
  EXPECT_TRUE(of("exact_gelu", [](const Array& x) { return 0.5 * x * erfc(-x * std::sqrt(0.5)); }));
  EXPECT_TRUE(of("silu", [](const Array& x) { return sigmoid(x) * x; }));
  EXPECT_TRUE(
      of("", [](const Array& x) { return 0.5 * x * (1 + tanh(0.7978845608 * (x + 0.0447 * pow(x, 3.0)))); }));
  EXPECT_TRUE(of("", [](const Array& x) { return x * sigmoid(1.702 * x); }));
  EXPECT_TRUE(of("", [](const Array& x) { return x * sigmoid(stop_gradient(x)); }));
}

TEST(Idioms, Norms) {
  const std::vector<Shape> shapes{{2, 6, 6}, {6}, {6}};
  const auto row_mean = [](const Array& x) { return mean(x, -1, true); };
  EXPECT_TRUE(becomes("rms_norm", shapes, [&](const Arrays& x) {
    return (1 + x[1]) * (x[0] * rsqrt(row_mean(pow(x[0], 2.0)) + 0.01));
  }));
  EXPECT_TRUE(becomes("rms_norm", shapes,
                      [&](const Arrays& x) { return x[0] / sqrt(row_mean(x[0] * x[0]) + 0.5) + x[2]; }));
  EXPECT_TRUE(becomes("layer_norm", shapes, [&](const Arrays& x) {
    return (x[0] - row_mean(x[0])) / sqrt(var(x[0], -1, true) + 0.1) * x[1] + x[2];
  }));
  EXPECT_TRUE(becomes("layer_norm", shapes, [&](const Arrays& x) {
    const Array spread = maximum(0.0, mean(square(x[0]), -1) - square(mean(x[0], -1)));
    return (x[0] - row_mean(x[0])) * (rsqrt(expand_dims(spread, -1) + 1e-3) * reshape(x[1], {1, 1, 6})) +
           x[2];
  }));
}

TEST(Idioms, WhatOnlyLooksLikeANormStays) {
  const auto stays = [](Array (*formula)(const Array&)) {
    return becomes("", {{6, 6}}, [=](const Arrays& x) { return formula(x[0]); });
  };
  // Without its axis, the rows' means meet the columns.
  EXPECT_TRUE(stays([](const Array& x) { return x * rsqrt(mean(square(x), -1) + 0.1); }));
  EXPECT_TRUE(stays([](const Array& x) { return x * rsqrt(mean(square(x), 0, true) + 0.1); }));
  EXPECT_TRUE(stays([](const Array& x) { return x * rsqrt(sum(square(x), -1, true) / 5 + 0.1); }));
  EXPECT_TRUE(stays([](const Array& x) { return x / (sqrt(mean(square(x), -1, true)) + 0.1); }));
  EXPECT_TRUE(
      stays([](const Array& x) { return x * rsqrt(stop_gradient(mean(square(x), -1, true)) + 0.1); }));
}

Array scores_of(const Arrays& x) { return matmul(x[0], swapaxes(x[1], -1, -2)); }
Array causal(std::int64_t queries, std::int64_t keys) {
  return expand_dims(arange(queries), 1) >= arange(keys);
}

TEST(Idioms, AttentionWithScalesBiasesAndMasks) {
  const std::vector<Shape> shapes{{2, 3, 35, 8}, {2, 3, 37, 8}, {2, 3, 37, 5}, {3, 1, 37}};
  const auto with = [&](const std::string& op, const Formula& scores) {
    return becomes(op, shapes, [=](const Arrays& x) { return matmul(softmax(scores(x), -1), x[2]); });
  };
  EXPECT_TRUE(with("attention", scores_of));
  EXPECT_TRUE(with("attention", [](const Arrays& x) { return x[3] + scores_of(x) / std::sqrt(8.0); }));
  EXPECT_TRUE(with("attention", [](const Arrays& x) {
    return where(causal(35, 37), 0.3 * scores_of(x) + x[3], -INFINITY);
  }));
  EXPECT_TRUE(with("attention", [](const Arrays& x) {
    return where(~causal(35, 37), -std::numeric_limits<double>::infinity(), scores_of(x));
  }));
  // The first queries see no key, and so weigh all values alike.
  EXPECT_TRUE(with("attention", [](const Arrays& x) {
    return where(causal(35, 37) & (arange(37) > 3), scores_of(x), -1e9);
  }));
  // A bias could be as low as the hidden scores.
  EXPECT_TRUE(with("", [](const Arrays& x) { return where(causal(35, 37), scores_of(x) + x[3], -1e9); }));
  EXPECT_TRUE(with("", [](const Arrays& x) { return where(causal(35, 37), scores_of(x), -5.0); }));
  EXPECT_TRUE(with("", [](const Arrays& x) { return (scores_of(x) + x[3]) * 0.5; }));
  EXPECT_TRUE(with("", [](const Arrays& x) { return scores_of(x) * -1.0; }));
}

TEST(Idioms, AQueryWhoseKeysAreAllAtMinusInfinityStaysNaN) {
  const auto loss = [](const Arrays& x) {
    return sum(matmul(softmax(where(causal(35, 37) & (arange(37) > 3), scores_of(x), -INFINITY), -1), x[2]));
  };
  const Arrays inputs = random_inputs({{2, 3, 35, 8}, {2, 3, 37, 8}, {2, 3, 37, 5}});
  EXPECT_TRUE(std::isnan(loss(inputs).item<float>()));
  EXPECT_TRUE(std::isnan(shoal::value_and_grad(loss)(inputs).first.item<float>()));
}

TEST(Idioms, AttentionInTheLayoutsThatEinsumGives) {
  EXPECT_TRUE(becomes("attention", {{4, 8}, {6, 8}, {6, 3}},
                      [](const Arrays& x) { return matmul(softmax(scores_of(x), -1), x[2]); }));
  EXPECT_TRUE(becomes("attention", {{2, 4, 8}, {2, 4, 8}, {2, 3, 4}},
                      [](const Arrays& x) { return matmul(x[2], softmax(scores_of(x), 1)); }));
  // Three heads share each of two heads of keys, and are merged with the positions for both products.
  EXPECT_TRUE(becomes("attention", {{2, 2, 15, 8}, {2, 2, 5, 8}, {2, 2, 7, 5}}, [](const Arrays& x) {
    const Array scores = swapaxes(reshape(scores_of(x), {2, 2, 5, 3, 5}), 2, 3);
    const Array weights = reshape(softmax(where(causal(5, 5), scores, -1e30), -1), {2, 2, 15, 5});
    return matmul(x[2], swapaxes(weights, 2, 3));
  }));
  // This softmax runs over the axis that the second product keeps.
  EXPECT_TRUE(becomes("", {{4, 8}, {4, 8}, {4, 3}},
                      [](const Arrays& x) { return matmul(softmax(scores_of(x), 0), x[2]); }));
}

TEST(Idioms, AreFoundInsideRemat) {
  EXPECT_TRUE(becomes("silu", {{3, 5}}, [](const Arrays& x) {
    return remat([](const Array& y) { return y * sigmoid(y); })(x[0]);
  }));
}

}  // namespace
}  // namespace shoal::detail
