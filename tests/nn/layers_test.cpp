#include <cmath>
#include <cstdint>
#include <limits>
#include <utility>
#include <vector>

#include <gtest/gtest.h>

#include "shoal/core.h"
#include "shoal/nn.h"
#include "support/checks.h"

namespace shoal::nn {
namespace {

using test::all_close;
using test::same_bits;
using test::throws;

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

Array floats(const std::vector<float>& values, Shape shape) { return {values, std::move(shape)}; }
Array noise(std::uint64_t seed, const Shape& shape) { return random::normal(random::key(seed), shape); }
Pass training(std::int64_t examples) {
  return Pass::training(example_keys(random::key(1), arange(examples)));
}

TEST(Loss, CrossEntropyCountsOnlyWhatTheMaskKeeps) {
  const Array logits = log(floats({1, 3, 4, 1, 1, 1}, {3, 2}));
  const Loss loss = cross_entropy(logits, array({1, 1, -100}), array({1, 1, 0}) > 0);
  EXPECT_NEAR(loss.sum.item<double>(), -std::log(0.75) - std::log(0.2), 1e-6);
  EXPECT_EQ(loss.count.item<double>(), 2);
  EXPECT_EQ(loss.metrics.at("accuracy").item<double>(), 1);

  const Loss weighted = cross_entropy(logits, array({1, 1, -100}), array({3.0F, 0.5F, 0.0F}));
  EXPECT_NEAR(weighted.mean().item<double>(), (-3 * std::log(0.75) - 0.5 * std::log(0.2)) / 3.5, 1e-6);
  EXPECT_EQ(weighted.metrics.at("accuracy").item<double>(), 3);
}

TEST(Loss, MaskedTargetsReachNeitherTheValueNorTheGradient) {
  const Array targets = floats({1, 0, kNan, kNan}, {2, 2});
  const Array mask = array({1, 0});
  const Array x = floats({3, -1, 5, 5}, {2, 2});

  const auto [squared, squared_grad] =
      value_and_grad([&](const Array& p) { return squared_error(p, targets, mask).mean(); })(x);
  EXPECT_EQ(squared.item<double>(), 2.5);
  EXPECT_TRUE(all_close(squared_grad, floats({2, -1, 0, 0}, {2, 2})));

  const auto [binary, binary_grad] =
      value_and_grad([&](const Array& z) { return binary_cross_entropy(z, targets, mask).sum; })(x);
  EXPECT_NEAR(binary.item<double>(), std::log1p(std::exp(-3)) + std::log1p(std::exp(-1)), 1e-6);
  EXPECT_TRUE(all_close(binary_grad, floats({-0.04742587F, 0.26894142F, 0, 0}, {2, 2})));
}

TEST(Loss, BinaryCrossEntropyTakesExtremeLogits) {
  const Loss loss = binary_cross_entropy(array({500.0F, -500.0F, -500.0F}), array({1.0F, 0.0F, 1.0F}));
  EXPECT_EQ(loss.sum.item<double>(), 500);
  EXPECT_EQ(loss.metrics.at("accuracy").item<double>(), 2);
}

TEST(Loss, NothingCountedGivesZeros) {
  const auto [value, gradient] = value_and_grad([](const Array& logits) {
    return cross_entropy(logits, array({0, 1}), zeros({2})).mean();
  })(noise(0, {2, 3}));
  EXPECT_EQ(value.item<double>(), 0);
  EXPECT_TRUE(all_close(gradient, zeros({2, 3}), 0));
  EXPECT_EQ(cross_entropy(zeros({0, 3}), zeros({0}, DType::i32)).mean().item<double>(), 0);
}

TEST(Loss, ReplicasWithOneAndNineTokensGiveTheGlobalMean) {
  const Array logits = noise(0, {2, 9, 4});
  const Array labels = random::randint(random::key(1), {2, 9}, 0, 4);
  const Array mask = arange(9) < Array(std::vector{1, 9}, {2, 1});
  const Array means = pmap(
      [](const Array& z, const Array& y, const Array& m) { return psum(cross_entropy(z, y, m), "i").mean(); },
      {.axis_name = "i"})(logits, labels, mask);
  const Array each = softmax_cross_entropy(logits, labels);
  EXPECT_TRUE(all_close(means[0], (each[0][0] + sum(each[1])) / 10));
}

TEST(Loss, SumsInF32WhenTheInputIsNarrower) {
  const Loss loss = squared_error(ones({1001}, DType::bf16), zeros({1001}, DType::bf16));
  EXPECT_EQ(loss.sum.item<double>(), 1001);
  EXPECT_EQ(loss.count.item<double>(), 1001);
}

TEST(Loss, RefusesShapesThatWouldBroadcast) {
  EXPECT_TRUE(throws([] { squared_error(zeros({4, 1}), zeros({4})); }, {"squared_error", "[4, 1]", "[4]"}));
  EXPECT_TRUE(throws([] { squared_error(zeros({4, 2}), zeros({4, 2}), ones({2})); }, {"mask", "[2]"}));
  EXPECT_TRUE(throws([] { cross_entropy(zeros({4, 2}), zeros({4, 2})); }, {"f32", "index"}));
  EXPECT_TRUE(throws([] { cross_entropy(zeros({4, 2}), arange(3)); }, {"[3]", "[4, 2]"}));
  EXPECT_THROW(cross_entropy(zeros({3, 2}), arange(3)).sum.to_vector<float>(), InvalidArgument);
}

TEST(Initializer, VarianceFollowsTheFanIn) {
  const Shape shape{3, 3, 20, 100};
  EXPECT_NEAR(var(lecun_normal()(random::key(0), shape)).item<double>() * 180, 1, 0.05);
  EXPECT_NEAR(var(he_normal()(random::key(0), shape)).item<double>() * 180, 2, 0.1);
}

TEST(Dense, IsAnAffineMapOfTheLastAxis) {
  const Dense layer{.weight = floats({1, 2, 3, 4}, {2, 2}), .bias = array({10.0F, 20.0F})};
  EXPECT_TRUE(all_close(layer(floats({1, 0, 1, 1}, {2, 1, 2})), floats({11, 22, 14, 26}, {2, 1, 2})));
  EXPECT_TRUE(throws([&] { layer(zeros({5, 3})); }, {"Dense", "[5, 3]", "2 features"}));
  EXPECT_EQ(tree_paths(Dense::init(random::key(0), 2, 3, {.bias = false})),
            std::vector<std::string>{"weight"});
  EXPECT_TRUE(throws([] { Dense::init(random::key(0), 2, 0); }, {"outputs is 0"}));
}

TEST(Conv, CompilesAgainWhenItsOptionsChange) {
  Conv layer = Conv::init(random::key(0), 1, 1, {3});
  layer.weight = floats({2, 3, 4}, {3, 1, 1});
  layer.bias = array({100.0F});
  const Array x = reshape(arange(5, DType::f32), {1, 5, 1});
  const auto apply = jit([](const Conv& conv, const Array& input) { return conv(input); });
  EXPECT_TRUE(all_close(apply(layer, x), floats({111, 120, 129}, {1, 3, 1})));
  layer.options.stride = {2};
  EXPECT_TRUE(all_close(apply(layer, x), floats({111, 129}, {1, 2, 1})));
  EXPECT_TRUE(throws([] { Conv::init(random::key(0), 4, 6, {3, 3}, {.groups = 4}); }, {"4 groups"}));
}

TEST(Pool, TakesTheMaximumOrTheMeanOfEachWindow) {
  const Array x = floats({1, 2, 3, 6}, {1, 2, 2, 1});
  EXPECT_EQ(MaxPool{}(x).item<double>(), 6);
  EXPECT_EQ(AvgPool{}(x).item<double>(), 3);
}

TEST(Embedding, GradientsOfRepeatedIdsAddUp) {
  const Embedding layer{.table = floats({1, 2, 3, 4, 5, 6}, {3, 2})};
  const Array ids = array({2, 0, 2});
  EXPECT_TRUE(all_close(layer(ids), floats({5, 6, 1, 2, 5, 6}, {3, 2})));
  EXPECT_TRUE(all_close(layer.attend(floats({1, 1}, {1, 2})), floats({3, 7, 11}, {1, 3})));
  const Embedding gradient = grad([&](const Embedding& e) { return sum(e(ids)); })(layer);
  EXPECT_TRUE(all_close(gradient.table, floats({1, 1, 0, 0, 2, 2}, {3, 2})));
}

TEST(Dropout, DropsItsShareAndKeepsTheMean) {
  const Dropout dropout{0.25};
  const Array x = ones({10, 2000});
  Pass pass = training(10);
  const Array y = dropout(x, pass);
  EXPECT_NEAR(mean(y == 0).item<double>(), 0.25, 0.01);
  EXPECT_NEAR(mean(y).item<double>(), 1, 0.02);
  EXPECT_FALSE(same_bits(y[0], y[1]));
  EXPECT_FALSE(same_bits(dropout(x, pass), y));

  Pass evaluation = Pass::evaluation();
  EXPECT_TRUE(dropout(x, evaluation).is(x));
  EXPECT_TRUE(throws([&] { evaluation.next_keys(); }, {"evaluation"}));
  EXPECT_TRUE(throws([&] { dropout(ones({9, 2}), pass); }, {"[9, 2]", "10 examples"}));
  EXPECT_TRUE(throws([&] { Dropout{1}(x, pass); }, {"rate is 1"}));
}

TEST(Dropout, MasksFollowTheExampleAndTheStepButNotTheDevice) {
  const auto drop = [](const Array& key, const Array& positions) {
    Pass pass = Pass::training(example_keys(key, positions));
    return Dropout{0.5}(ones({positions.shape(0), 64}), pass);
  };
  const Array whole = drop(random::key(7), arange(6));
  const Array parts = pmap(drop, {.in_axes = {kBroadcast, 0}})(random::key(7), reshape(arange(6), {3, 2}));
  EXPECT_TRUE(same_bits(reshape(parts, {6, 64}), whole));
  EXPECT_FALSE(same_bits(drop(random::key(8), arange(6)), whole));
}

TEST(Norm, LayerAndRmsNormStartAsPlainNormalisation) {
  const Array x = floats({1, 7}, {1, 2});
  EXPECT_TRUE(all_close(LayerNorm::init(2, 7)(x), floats({-0.75, 0.75}, {1, 2})));
  EXPECT_TRUE(all_close(RmsNorm::init(2, 75)(x), floats({0.1F, 0.7F}, {1, 2})));
}

TEST(BatchNorm, TrainsOnTheBatchAndEvaluatesOnItsMemory) {
  BatchNorm layer = BatchNorm::init(2, {.momentum = 0.75, .epsilon = 0});
  const Array x = floats({10001, 0, 10003, 8}, {2, 1, 2});
  EXPECT_TRUE(all_close(layer(x, training(2)), floats({-1, -1, 1, 1}, {2, 1, 2})));
  EXPECT_TRUE(all_close(layer.running_mean, array({2500.5F, 1.0F})));
  EXPECT_TRUE(all_close(layer.running_variance, array({1.0F, 4.75F})));

  const BatchNorm before = layer;
  EXPECT_TRUE(
      all_close(layer(x, Pass::evaluation()), (x - layer.running_mean) / sqrt(layer.running_variance)));
  layer.options.epsilon = 1e-5;  // An empty batch has a variance of 0.
  EXPECT_TRUE(all_close(layer(x, training(2), zeros({2})), zeros({2, 1, 2})));
  EXPECT_TRUE(same_bits(layer.running_mean, before.running_mean));
  EXPECT_TRUE(same_bits(layer.running_variance, before.running_variance));
}

struct Normalized {
  Array output, running_mean, running_variance, input_gradient;
  SHOAL_FIELDS(output, running_mean, running_variance, input_gradient)
};

Normalized train_batch_norm(const std::string& axis, const Array& x, const Array& cotangent,
                            const Array& mask) {
  auto [gradient, result] = grad([&](const Array& input) {
    BatchNorm layer = BatchNorm::init(2, {.axis_name = axis});
    const Array y = layer(input, training(input.shape(0)), mask);
    return std::pair{sum(y * cotangent), Normalized{y, layer.running_mean, layer.running_variance, {}}};
  })(x);
  result.input_gradient = gradient;
  return result;
}

TEST(BatchNorm, ReplicasWithThreeOneAndNoExamplesActAsOneBatch) {
  const Array x = 3 * noise(0, {4, 2}) + 5;
  const Array cotangent = noise(1, {4, 2});
  const Normalized whole = train_batch_norm("", x, cotangent, {});
  EXPECT_TRUE(all_close(whole.output, (x - mean(x, 0)) * rsqrt(var(x, 0) + 1e-5)));

  const auto spread = [](const Array& rows, double filler) {
    return reshape(pad(rows, {{0, 5}, {0, 0}}, filler), {3, 3, 2});
  };
  const auto replica = [](const Array& rows, const Array& weights, const Array& mask) {
    return train_batch_norm("i", rows, weights, mask);
  };
  const Array mask = reshape(arange(9) < 4, {3, 3});
  for (const Normalized& parts :
       {pmap(replica, {.axis_name = "i"})(spread(x, kNan), spread(cotangent, 0), mask),
        vmap(replica, {.axis_name = "i"})(spread(x, kNan), spread(cotangent, 0), mask)}) {
    EXPECT_TRUE(all_close(slice_in_dim(reshape(parts.output, {9, 2}), 0, 4), whole.output));
    EXPECT_TRUE(all_close(parts.input_gradient, spread(whole.input_gradient, 0)));
    EXPECT_TRUE(all_close(parts.running_mean, broadcast_to(whole.running_mean, {3, 2})));
    EXPECT_TRUE(all_close(parts.running_variance, broadcast_to(whole.running_variance, {3, 2})));
  }
}

TEST(MultiHeadAttention, EqualsItsHeadsComputedOneByOne) {
  const auto layer = MultiHeadAttention::init(random::key(0), 8, 2);
  const Array x = noise(1, {3, 5, 8});
  const Arrays columns = split(layer.qkv(x), 6, -1);
  const Array visible = expand_dims(arange(5), 1) >= arange(5);
  Arrays heads;
  for (const std::size_t h : {0U, 1U}) {
    const Array scores = matmul(columns[h], swapaxes(columns[2 + h], 1, 2)) / 2;
    heads.push_back(matmul(softmax(where(visible, scores, -1e30)), columns[4 + h]));
  }
  EXPECT_TRUE(all_close(layer(x, {.causal = true}), layer.output(concatenate(heads, -1))));
  EXPECT_TRUE(throws([] { MultiHeadAttention::init(random::key(0), 8, 3); }, {"8", "3 heads"}));
}

Array unrolled(const Lstm& layer, const Array& x) {
  Array hidden = zeros({x.shape(0), 4});
  Array cell = hidden;
  Arrays outputs;
  for (std::int64_t t = 0; t < x.shape(1); ++t) {
    const Array z = layer.input(swapaxes(x, 0, 1)[t]) + matmul(hidden, layer.recurrent.weight);
    const auto gate = [&](std::int64_t i) { return slice_in_dim(z, 4 * i, 4 * i + 4, 1); };
    cell = sigmoid(gate(0)) * tanh(gate(2)) + sigmoid(gate(1)) * cell;
    hidden = tanh(cell) * sigmoid(gate(3));
    outputs.push_back(hidden);
  }
  return stack(outputs, 1);
}

TEST(Lstm, EqualsTheUnrolledLoopInValueAndGradient) {
  const Lstm layer = Lstm::init(random::key(0), 3, 4);
  const Array x = noise(1, {2, 6, 3});
  EXPECT_TRUE(all_close(layer(x), unrolled(layer, x)));
  EXPECT_TRUE(all_close(layer.input.bias, astype(floor_divide(arange(16), 4) == 1, DType::f32)));

  const Arrays actual = tree_leaves(grad([&](const Lstm& l) { return sum(square(l(x))); })(layer));
  const Arrays expected =
      tree_leaves(grad([&](const Lstm& l) { return sum(square(unrolled(l, x))); })(layer));
  ASSERT_EQ(actual.size(), 3U);
  for (std::size_t i = 0; i < actual.size(); ++i) EXPECT_TRUE(all_close(actual[i], expected[i]));
}

TEST(Lstm, ContinuesFromItsState) {
  const Lstm layer = Lstm::init(random::key(0), 3, 4);
  const Array x = noise(1, {2, 6, 3});
  const Arrays halves = split(x, 2, 1);
  const auto [state, first] = layer(halves[0], layer.zero_state(2));
  EXPECT_TRUE(all_close(concatenate({first, layer(halves[1], state).second}, 1), layer(x)));
  EXPECT_TRUE(throws([&] { layer(x, layer.zero_state(5)); }, {"[5, 4]", "zero_state(2)"}));
}

}  // namespace
}  // namespace shoal::nn
