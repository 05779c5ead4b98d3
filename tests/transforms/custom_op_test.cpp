#include <cmath>

#include "transforms/helpers.h"

namespace shoal::test {
namespace {

/// (x, y) to (radius, angle).
CustomOpDefinition polar_definition(const std::string& name) {
  return {
      .name = name,
      .infer =
          [](const std::vector<ArraySpec>& inputs) {
            if (inputs.size() != 2 || inputs[0].shape != inputs[1].shape)
              throw InvalidArgument("unlike shapes");
            return inputs;
          },
      .kernel =
          [](const HostInputs& inputs, const HostOutputs& outputs) {
            const auto x = inputs[0].values<float>();
            const auto y = inputs[1].values<float>();
            for (std::size_t i = 0; i < x.size(); ++i) {
              outputs[0].values<float>()[i] = std::hypot(x[i], y[i]);
              outputs[1].values<float>()[i] = std::atan2(y[i], x[i]);
            }
          },
      .vjp =
          [](const Arrays& in, const Arrays& out, const Arrays& g) {
            const Array along = g[0] / out[0];
            const Array around = g[1] / square(out[0]);
            return Arrays{along * in[0] - around * in[1], along * in[1] + around * in[0]};
          },
  };
}

const CustomOp& polar() {
  static const CustomOp op(polar_definition("polar"));
  return op;
}

TEST(CustomOp, WorksUnderEveryTransform) {
  const Array y = noise({3, 2}, 1);
  const Unary custom = [&](const Array& x) { return sum(stack(polar()({transpose(x), y}))); };
  const Unary built_in = [&](const Array& x) {
    return sum(sqrt(square(transpose(x)) + square(y)) + atan2(y, transpose(x)));
  };
  const auto results = [](const Unary& function) {
    const Array xs = noise({4, 2, 3});
    const Unary slope = grad(function);
    const Unary curvature = grad(Unary([&](const Array& x) { return sum(slope(x)); }));
    return Arrays{
        function(xs[0]),     jit(function)(xs[0]),
        vmap(function)(xs),  pmap(slope)(xs),
        vmap(curvature)(xs), grad(Unary([&](const Array& x) { return sum(vmap(function)(x)); }))(xs)};
  };
  const Arrays actual = results(custom);
  const Arrays expected = results(built_in);
  for (std::size_t i = 0; i < actual.size(); ++i) EXPECT_TRUE(all_close(actual[i], expected[i], 1e-4)) << i;
}

TEST(CustomOp, GetsZerosForTheCotangentOfAnUnusedOutput) {
  const Unary radius = [](const Array& x) { return polar()({x, full({}, 4)})[0]; };
  EXPECT_FLOAT_EQ(grad(radius)(full({}, 3)).item<float>(), 0.6F);
}

TEST(CustomOp, MistakesAreNamed) {
  EXPECT_TRUE(throws([] { polar()({ones({2}), ones({3})}); }, {"unlike shapes"}));
  EXPECT_TRUE(throws([] { polar()({arange(2), arange(2)}); }, {"i32", "f32"}));
  EXPECT_TRUE(throws([] { CustomOp(polar_definition("polar")); }, {"polar", "already"}));
  EXPECT_TRUE(throws([] { CustomOp({.name = "hollow", .infer = {}, .kernel = {}}); }, {"hollow", "kernel"}));

  const auto gradient_with = [](const std::string& name, const decltype(CustomOpDefinition::vjp)& rule) {
    CustomOpDefinition definition = polar_definition(name);
    definition.vjp = rule;
    const CustomOp op(definition);
    grad(Unary([&](const Array& x) { return sum(op({x, x})[0]); }))(ones({2}));
  };
  EXPECT_TRUE(throws([&] { gradient_with("no_rule", {}); }, {"no_rule", "gradient"}));
  EXPECT_TRUE(throws([&] { gradient_with("too_few", [](auto&, auto&, auto& g) { return Arrays{g[0]}; }); },
                     {"too_few"}));
  EXPECT_TRUE(
      throws([&] { gradient_with("misshapen", [](auto&, auto&, auto&) { return Arrays(2, ones({3})); }); },
             {"misshapen", "[3]", "[2]"}));
}

TEST(CustomOp, EffectsAreNeverDroppedMergedOrReordered) {
  std::vector<float> log;
  const Unary record = probe([&](auto values) { log.push_back(values[0]); });
  const Unary function = [&](const Array& x) {
    const Array late = record(x + 2);
    record(x);
    record(x);
    cond(x > 0, record, Unary(square), x + 5);
    return late;
  };
  jit(function)(ones({}));
  EXPECT_THAT(log, ElementsAre(3, 1, 1, 6));
  log.clear();
  jit(Unary(grad(function)))(ones({}));
  EXPECT_THAT(log, ElementsAre(3, 1, 1, 6));
  log.clear();
  jit(Unary([&](const Array& x) {
    vmap(record)(x);
    return x;
  }))(floats({4, 5}));
  EXPECT_THAT(log, ElementsAre(4, 5));
}

TEST(CustomOp, ScansKeepEffectsSingleWhenDifferentiated) {
  std::vector<float> log;
  const Unary record = probe([&](auto values) { log.push_back(values[0]); });
  const Unary product = [&](const Array& x) {
    return scan([&](const Array& carry, const Array& v) { return std::pair{carry * record(v), Arrays{}}; },
                ones({}), x)
        .first;
  };
  EXPECT_THAT(values_of(grad(product)(floats({2, 3}))), ElementsAre(3, 2));
  EXPECT_THAT(log, ElementsAre(2, 3));
}

}  // namespace
}  // namespace shoal::test
