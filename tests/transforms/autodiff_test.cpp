#include <atomic>

#include "transforms/helpers.h"

namespace shoal::test {
namespace {

struct Model {
  Array weight, steps;
  std::optional<Array> bias;
  std::map<std::string, Arrays> extras;
  double scale = 1;
  SHOAL_FIELDS(weight, steps, bias, extras, scale)
};

Model example_model() {
  return {floats({1, 2}), arange(2), std::nullopt, {{"unused", {ones({3}, DType::bf16)}}}, 3};
}

TEST(Tree, NamesItsLeavesByPath) {
  const Model model = example_model();
  EXPECT_THAT(tree_paths(model), ElementsAre("weight", "steps", "extras.unused.0"));

  NamedArrays named = tree_to_named(model);
  named["weight"] = floats({5, 6});
  EXPECT_THAT(values_of(tree_from_named(model, named).weight), ElementsAre(5, 6));
  named["weight"] = floats({5});
  EXPECT_TRUE(throws([&] { tree_from_named(model, named); }, {"weight", "[1]", "[2]"}));
  named.erase("weight");
  EXPECT_TRUE(throws([&] { tree_from_named(model, named); }, {"weight"}));
  named = tree_to_named(model);
  named["stray"] = model.weight;
  EXPECT_TRUE(throws([&] { tree_from_named(model, named); }, {"stray"}));
}

TEST(Tree, MapsTreesOfOneStructureOnly) {
  const Model model = example_model();
  EXPECT_THAT(values_of(tree_map(std::plus(), model, model).weight), ElementsAre(2, 4));
  Model other = model;
  other.bias = zeros({});
  EXPECT_TRUE(throws([&] { tree_map(std::plus(), model, other); }, {"tree_map", "structure"}));
  EXPECT_TRUE(throws([&] { tree_unflatten(model, {model.weight}); }, {"3", "1"}));
}

TEST(Grad, HasTheTypeOfItsArgument) {
  const auto loss = [](const Model& m, const Array& x) {
    return m.scale * sum(m.weight * x * (m.steps + 1));
  };
  const auto [value, gradient] = value_and_grad(loss)(example_model(), floats({10, 100}));
  EXPECT_EQ(value.item<float>(), 1230);
  EXPECT_TRUE(same_bits(gradient.weight, floats({30, 600})));
  EXPECT_TRUE(same_bits(gradient.steps, zeros({2}, DType::i32)));
  EXPECT_TRUE(same_bits(gradient.extras.at("unused")[0], zeros({3}, DType::bf16)));
  EXPECT_FALSE(gradient.bias);
  EXPECT_EQ(gradient.scale, 3);
}

TEST(Grad, PassesAuxiliaryOutputsThrough) {
  const auto with_auxiliary = [](const Array& x) {
    return std::pair{sum(square(x)), Arrays{x * 10, argmax(x)}};
  };
  const auto [gradient, auxiliary] = grad(with_auxiliary)(floats({1, 2}));
  EXPECT_THAT(values_of(gradient), ElementsAre(2, 4));
  EXPECT_THAT(values_of(auxiliary[0]), ElementsAre(10, 20));
  EXPECT_EQ(auxiliary[1].item<int>(), 1);

  const Unary of_auxiliary = [&](const Array& x) { return sum(grad(with_auxiliary)(x).second[0]); };
  EXPECT_THAT(values_of(grad(of_auxiliary)(floats({1, 2}))), ElementsAre(10, 10));
}

TEST(Grad, TellsApartTwoUsesOfOneArray) {
  const Array x = full({}, 3);
  const Binary product = [](const Array& a, const Array& b) { return a * b; };
  EXPECT_EQ(grad(product)(x, x).item<float>(), 3);
  EXPECT_EQ(grad(Unary([&](const Array& a) { return a * x; }))(x).item<float>(), 3);
}

TEST(Grad, HandlesTheIdentityAndConstants) {
  EXPECT_EQ(grad(Unary(std::identity()))(full({}, 3)).item<float>(), 1);
  EXPECT_TRUE(same_bits(grad(Unary([](const Array&) { return ones({}); }))(ones({2})), zeros({2})));
  EXPECT_EQ(grad(Unary(square))(Array(3.0)).item<float>(), 6);
}

TEST(Grad, RefusesResultsThatAreNoFloatScalar) {
  EXPECT_TRUE(throws([] { grad(Unary(square))(ones({3})); }, {"grad", "scalar", "f32[3]"}));
  EXPECT_TRUE(
      throws([] { grad(Unary([](const Array& x) { return argmax(x); }))(ones({3})); }, {"grad", "i32"}));
}

TEST(Grad, CopesWithLongChains) {
  const Unary chain = [](Array x) {
    for (int i = 0; i < 5000; ++i) x = i % 2 == 0 ? x * 2 : x / 2 + 1;
    return x;
  };
  EXPECT_EQ(jit(Unary(grad(chain)))(ones({})).item<float>(), 1);
}

TEST(Vjp, PullsBackManyTimesWithOneForwardPass) {
  std::atomic<int> runs = 0;
  const Unary counted = probe([&](auto) { ++runs; });
  const auto [result, pullback] =
      vjp([&](const Array& a, const Array& b) { return Arrays{counted(a) * b, a + b}; }, floats({2, 3}),
          full({}, 5));
  EXPECT_THAT(values_of(result[0]), ElementsAre(10, 15));

  const auto [of_a, of_b] = pullback({floats({1, 0}), floats({0, 1})});
  EXPECT_THAT(values_of(of_a), ElementsAre(5, 1));
  EXPECT_EQ(of_b.item<float>(), 3);
  EXPECT_EQ(std::get<1>(pullback({floats({0, 1}), floats({0, 0})})).item<float>(), 3);
  EXPECT_EQ(runs, 1);

  const auto& pull = pullback;
  EXPECT_TRUE(throws([&] { pull({floats({1}), floats({0, 1})}); }, {"cotangent", "[1]", "[2]"}));
  EXPECT_TRUE(throws([&] { pull({floats({0, 1})}); }, {"cotangent"}));
}

TEST(Vjp, PullbackCanBeMapped) {
  const Array matrix = counting({2, 3});
  const auto pullback = vjp(Unary([&](const Array& x) { return matmul(matrix, x); }), ones({3})).second;
  const Unary row = [&](const Array& cotangent) { return std::get<0>(pullback(cotangent)); };
  EXPECT_TRUE(all_close(vmap(row)(one_hot(arange(2), 2)), matrix));
}

TEST(CustomVjp, RuleSurvivesEveryTransform) {
  const Unary clipped = custom_vjp(
      Unary(std::identity()), [](const Array& x) { return std::pair{x, Arrays{}}; },
      [](const Arrays&, const Array& cotangent) { return clip(cotangent, -1, 1); });
  const Unary scanned = [&](const Array& x) {
    return scan([&](const Array& carry, const Array& row) { return std::pair{carry, clipped(row)}; }, x[0], x)
        .second;
  };
  const Unary branched = [&](const Array& x) { return cond(x[0] > 0, clipped, clipped, x); };
  for (const Unary& function : {clipped, Unary(jit(clipped)), Unary(vmap(clipped)), Unary(pmap(clipped)),
                                Unary(remat(clipped)), scanned, branched}) {
    const Unary loss = [&](const Array& x) { return sum(function(x) * floats({-5, 0.5, 5})); };
    EXPECT_THAT(values_of(grad(loss)(ones({3}))), ElementsAre(-1, 0.5, 1));
  }
}

TEST(CustomVjp, SumsTheCotangentOfABroadcastArgument) {
  const Binary product = custom_vjp(
      Binary(std::multiplies()),
      [](const Array& a, const Array& b) { return std::pair{a * b, Arrays{a, b}}; },
      [](const Arrays& saved, const Array& g) { return std::tuple{10 * g * saved[1], g * saved[0]}; });
  const Binary loss = [&](const Array& a, const Array& b) {
    return sum(vmap(product, {.in_axes = {kBroadcast, 0}})(a, b));
  };
  EXPECT_EQ(grad(loss)(ones({}), floats({1, 2, 3})).item<float>(), 60);
}

TEST(CustomVjp, MakesTheConjugatePairOfTensorParallelism) {
  const Unary enter = custom_vjp(
      Unary(std::identity()), [](const Array& x) { return std::pair{x, Arrays{}}; },
      [](const Arrays&, const Array& g) { return psum(g, "i"); });
  const Unary leave = custom_vjp(
      Unary([](const Array& x) { return psum(x, "i"); }),
      [](const Array& x) { return std::pair{psum(x, "i"), Arrays{}}; },
      [](const Arrays&, const Array& g) { return g; });
  const Binary slope = grad(Binary([&](const Array& x, const Array& w) { return leave(enter(x) * w); }));
  const Array weights = floats({1, 2, 4});
  EXPECT_THAT(values_of(pmap(slope, {"i", {kBroadcast, 0}})(ones({}), weights)), ElementsAre(7, 7, 7));
  EXPECT_THAT(values_of(vmap(slope, {"i", {kBroadcast, 0}})(ones({}), weights)), ElementsAre(7, 7, 7));
}

TEST(CustomVjp, RefusesWhatItCannotDifferentiate) {
  const auto gradient_with = [](const Unary& forward, const Unary& backward) {
    const Unary function = custom_vjp(
        forward, [=](const Array& x) { return std::pair{forward(x), Arrays{}}; },
        [=](const Arrays&, const Array& g) { return backward(g); });
    return grad(Unary([=](const Array& x) { return sum(function(x)); }));
  };
  const Unary same = std::identity();
  EXPECT_TRUE(throws([&] { gradient_with(same, [](const Array& g) { return g[0]; })(ones({2, 3})); },
                     {"custom_vjp", "[3]", "f32[2,3]"}));

  const Unary captures = [&](const Array& w) {
    const Unary scaled = [&](const Array& x) { return w * x; };
    return custom_vjp(
        scaled, [&](const Array& x) { return std::pair{scaled(x), Arrays{}}; },
        [](const Arrays&, const Array& g) { return g; })(ones({}));
  };
  EXPECT_TRUE(throws([&] { grad(captures)(ones({})); }, {"custom_vjp", "argument"}));
}

TEST(Remat, ComputesAgainInsteadOfKeeping) {
  std::atomic<int> runs = 0;
  const Unary counted = probe([&](auto) { ++runs; }, false);
  const Unary block = [&](const Array& x) { return sin(counted(2 * x)); };
  const Array x = noise({5});
  for (const bool again : {false, true}) {
    const Unary loss = [&](const Array& v) { return sum(square(again ? remat(block)(v) : block(v))); };
    runs = 0;
    EXPECT_TRUE(all_close(jit(Unary(grad(loss)))(x), 2 * sin(4 * x)));
    EXPECT_EQ(runs, again ? 2 : 1) << "the compiler must not merge the second pass with the first";
  }
}

}  // namespace
}  // namespace shoal::test
