// What the compiler joins into loops on a CPU, and where it puts their results.

#include <random>

#include <fmt/format.h>
#include <gmock/gmock.h>

#include "compile/compile.h"
#include "ops/trace.h"
#include "shoal/core.h"
#include "shoal/precision.h"
#include "support/checks.h"

namespace shoal::detail {
namespace {

Program compiled_for_cpu(const Arrays& inputs, FunctionRef<Arrays(const Arrays&)> function) {
  return compile(*trace(types_of(inputs), function).graph, host_device().backend());
}

/// The unfused ops are the reference, to the bit.
void expect_same_bits_in_steps(std::size_t steps, const Arrays& inputs,
                               const std::function<Arrays(const Arrays&)>& function) {
  const Program program = compiled_for_cpu(inputs, function);
  EXPECT_EQ(program.steps.size(), steps) << to_string(program);
  const Arrays expected = function(inputs);
  const Arrays actual = jit(function)(inputs);
  for (std::size_t i = 0; i < expected.size(); ++i) EXPECT_TRUE(test::same_bits(actual[i], expected[i])) << i;
}

TEST(Loops, SumTheirColumns) {
  for (const Shape& shape :
       std::vector<Shape>{{2, 16}, {5000, 17}, {333, 48}, {70, 1536}, {37, 1031}, {3, 41, 200}}) {
    SCOPED_TRACE(to_string(shape));
    const Axes rows = shape.size() == 2 ? Axes{0} : Axes{0, 1};
    expect_same_bits_in_steps(
        1, {random::normal(random::key(0), shape), random::normal(random::key(1), {shape.back()})},
        [&](const Arrays& x) {
          const Array y = relu(x[0] - x[1]);
          return Arrays{sum(y, rows), y, sum(y * y, rows)};
        });
  }
}

/// Ops that read the newest value in either place, older ones, scalars and a row, with some between them that
/// end a chain. Several values are results.
Arrays random_formula(const Arrays& inputs, std::uint32_t seed, int ops) {
  std::mt19937 draw(seed);
  Arrays values = inputs;
  for (int op = 0; op < ops; ++op) {
    const Array newest = values.back();
    const Array other = values[draw() % values.size()];
    const Arrays choices{newest + other,
                         other - newest,
                         newest * newest,
                         tanh(newest),
                         sin(other) * newest,
                         maximum(other, newest),
                         where(newest > other, other, newest),
                         newest / (abs(other) + 1)};
    values.push_back(choices[draw() % choices.size()]);
  }
  return {values[values.size() / 2], values[values.size() - 2], values.back()};
}

TEST(Loops, GiveTheBitsOfTheirOpsInChainsOfAnyShape) {
  for (const Shape& shape : std::vector<Shape>{{1, 1}, {3, 5}, {2, 64}, {7, 19}, {9, 288}, {33, 1031}}) {
    for (std::uint32_t seed = 0; seed < 6; ++seed) {
      SCOPED_TRACE(fmt::format("{} with seed {}", to_string(shape), seed));
      const auto draw = [&] {
        return Arrays{random::normal(random::key(0), {}), random::normal(random::key(1), {shape[1]}),
                      random::normal(random::key(2), shape), random::normal(random::key(3), shape)};
      };
      const auto formula = [&](const Arrays& x) {
        return random_formula(x, seed, 4 + 5 * static_cast<int>(seed));
      };
      const Arrays expected = formula(draw());
      const Arrays actual = jit(formula, {.donate_argnums = {0}})(draw());
      for (std::size_t i = 0; i < expected.size(); ++i)
        EXPECT_TRUE(test::same_bits(actual[i], expected[i])) << i;
    }
  }
}

TEST(Loops, MayHaveMoreOpsThanOneChain) {
  expect_same_bits_in_steps(1, {random::normal(random::key(0), {1000})}, [](const Arrays& x) {
    Array y = x[0];
    for (int i = 0; i < 100; ++i) y = tanh(y * 1.5 + x[0]);
    return Arrays{y};
  });
}

TEST(Loops, WithOneBodyAreOneStep) {
  Arrays inputs;
  for (const std::int64_t size : {5, 100'000, 2, 2049, 33'000})
    inputs.push_back(random::normal(random::key(size), {size}));
  expect_same_bits_in_steps(
      1, inputs, [](const Arrays& all) { return tree_map([](const Array& x) { return tanh(x) * 3; }, all); });
}

TEST(Loops, CopyEveryTransposition) {
  for (const DType dtype : {DType::f32, DType::f64, DType::u8}) {
    for (const Shape& shape : std::vector<Shape>{{37, 19, 3, 3}, {2, 3, 130, 17}}) {
      const Array x = astype(reshape(arange(element_count(shape)) % 251, shape), dtype);
      std::vector<int> order{0, 1, 2, 3};
      while (std::ranges::next_permutation(order).found) {
        const Array moved = transpose(x, order);
        std::vector<double> expected;
        for (std::int64_t index = 0; index < x.size(); ++index) {
          std::int64_t source = 0;
          for (std::int64_t axis = 3, rest = index; axis >= 0; rest /= shape[order[axis--]])
            source +=
                rest % shape[order[axis]] * element_count({shape.begin() + order[axis] + 1, shape.end()});
          expected.push_back(static_cast<double>(source % 251));
        }
        EXPECT_EQ(moved.to_vector<double>(), expected) << to_string(shape);
      }
    }
  }
}

TEST(Loops, ThatAreShortAndEndTogetherAreOneStep) {
  const Arrays inputs{random::normal(random::key(0), {200, 64}), random::normal(random::key(1), {64}),
                      random::normal(random::key(2), {64})};
  expect_same_bits_in_steps(2, inputs,
                            [](const Arrays& x) { return Arrays{where(x[0] > 0, tanh(x[1]), exp(x[2]))}; });
}

TEST(Loops, ThatAreShortJoinOnlyIfTheyReadEachOtherElementForElement) {
  const Arrays inputs{random::normal(random::key(0), {8, 8}), random::normal(random::key(1), {200, 8, 8})};
  const auto with = [](Array (*between)(const Array&)) {
    return [between](const Arrays& x) {
      const Array first = tanh(x[0]);
      const Array large = x[1] * first;
      return Arrays{large + exp(between(first))};
    };
  };
  expect_same_bits_in_steps(2, inputs, with([](const Array& x) { return x; }));
  expect_same_bits_in_steps(3, inputs, with([](const Array& x) { return transpose(x); }));
}

TEST(Matmuls, AddThemselvesToAnInputWhereThatKeepsTheBits) {
  const auto added = [](const Arrays& x) { return Arrays{x[2] + matmul(transpose(x[0]), x[1])}; };
  // A long sum starts anew with each panel, and a single column is computed as a row.
  for (const auto& [depth, columns, steps] :
       std::vector<std::array<std::int64_t, 3>>{{1, 70, 1}, {260, 300, 1}, {500, 70, 2}, {40, 1, 2}}) {
    const Arrays inputs{random::normal(random::key(0), {depth, 530}),
                        random::normal(random::key(1), {depth, columns}),
                        random::normal(random::key(2), {530, columns})};
    expect_same_bits_in_steps(steps, inputs, added);
    const Array expected = mixed_precision(added)(inputs)[0];
    EXPECT_TRUE(test::same_bits(jit(mixed_precision(added), {.donate_argnums = {0}})(inputs)[0], expected));
  }
}

TEST(Transposes, ThatUndoEachOtherCostNothing) {
  expect_same_bits_in_steps(1, {random::normal(random::key(0), {40, 40})},
                            [](const Arrays& x) { return Arrays{transpose(transpose(matmul(x[0], x[0])))}; });
}

TEST(Transposes, OfTheWeightsOfWinogradsMethodCostNothing) {
  // The second has few tiles, and so takes the other kernel.
  for (const auto& [side, in, out] : std::vector<std::array<std::int64_t, 3>>{{9, 35, 83}, {4, 147, 130}}) {
    const Arrays inputs{random::normal(random::key(0), {13, side, side, in}),
                        random::normal(random::key(1), {out, in, 3, 3}),
                        random::normal(random::key(2), {13, side, side, out})};
    expect_same_bits_in_steps(3, inputs, [](const Arrays& x) {
      const auto convolve = [](const Arrays& operands) {
        return conv2d(operands[0], transpose(operands[1], {2, 3, 1, 0}), {.padding = Padding::same()});
      };
      const auto [y, pullback] = vjp(convolve, Arrays{x[0], x[1]});
      const auto [gradients] = pullback(x[2]);
      return Arrays{y, gradients[0], gradients[1]};
    });
  }
}

TEST(Transposes, OfOtherConvolutionsWeightsAreCopied) {
  const Array x = random::normal(random::key(0), {6, 8, 8, 64});
  for (const auto& [weights, options] :
       std::vector<std::pair<Shape, ConvOptions>>{{{64, 64, 3, 3}, {.stride = {2}}},
                                                  {{64, 32, 3, 3}, {.groups = 2}},
                                                  {{8, 64, 3, 3}, {}},
                                                  {{64, 64, 1, 3}, {}}}) {
    expect_same_bits_in_steps(2, {x, random::normal(random::key(1), weights)},
                              [&, &options = options](const Arrays& in) {
                                return Arrays{conv2d(in[0], transpose(in[1], {2, 3, 1, 0}), options)};
                              });
  }
}

TEST(Winograd, GivesASmallImageTheSameBitsAloneAndInABatch) {
  const Array x = random::normal(random::key(0), {40, 4, 4, 160});
  const Array weights = random::normal(random::key(1), {3, 3, 160, 128});
  const ConvOptions same{.padding = Padding::same()};
  EXPECT_TRUE(test::same_bits(conv2d(slice_in_dim(x, 37, 38), weights, same),
                              slice_in_dim(conv2d(x, weights, same), 37, 38)));
}

TEST(Winograd, InBf16IsAboutAsExactAsRoundingOperandsAndResult) {
  const auto rounded = [](const Array& x) { return astype(astype(x, DType::bf16), DType::f32); };
  const auto all_three = [](const Arrays& x) {
    const auto convolve = [](const Arrays& operands) {
      return conv2d(operands[0], operands[1], {.padding = Padding::same()});
    };
    const auto [y, pullback] = vjp(convolve, Arrays{x[0], x[1]});
    const auto [gradients] = pullback(x[2]);
    return Arrays{y, gradients[0], gradients[1]};
  };
  for (const auto& [side, channels] : {std::pair<std::int64_t, std::int64_t>{11, 64}, {4, 160}}) {
    const Arrays inputs{relu(random::normal(random::key(0), {19, side, side, channels})),
                        random::normal(random::key(1), {3, 3, channels, channels}),
                        random::normal(random::key(2), {19, side, side, channels})};
    const Arrays exact = all_three(inputs);
    const Arrays autocast = tree_map(rounded, all_three(tree_map(rounded, inputs)));
    const Arrays own = mixed_precision(all_three)(inputs);
    for (std::size_t i = 0; i < own.size(); ++i) {
      const auto error = [&](const Array& x) { return sqrt(sum(square(x - exact[i]))).item<float>(); };
      EXPECT_LT(error(own[i]), 1.5 * error(autocast[i])) << i;
    }
  }
}

TEST(Loops, ApplyABiasAgainInsteadOfStoringTheSum) {
  const Arrays inputs{random::normal(random::key(0), {64, 64}), random::normal(random::key(1), {64})};
  const auto function = [](const Arrays& x) {
    const Array shifted = x[0] + x[1];
    return Arrays{matmul(tanh(shifted), x[0]) * shifted};
  };
  expect_same_bits_in_steps(3, inputs, function);
  EXPECT_EQ(compiled_for_cpu(inputs, function).steps.front().outputs.size(), 1);
}

TEST(MemoryPlan, KeepsActivationsInTheGradientsThatComeLater) {
  constexpr std::int64_t kLayers = 8;
  Arrays inputs(kLayers + 1);
  for (std::int64_t i = 0; i <= kLayers; ++i)
    inputs[i] = random::normal(random::key(i), {i < kLayers ? 512 : 128, 512}) / 16;
  const auto gradients = [](const Arrays& all) {
    return grad([&](const Arrays& weights) {
      Array x = all.back();
      for (const Array& weight : weights) x = tanh(matmul(x, weight));
      return sum(x);
    })(Arrays(all.begin(), all.end() - 1));
  };
  const Program program = compiled_for_cpu(inputs, gradients);
  EXPECT_LE(program.arena_bytes, 3 * inputs.back().nbytes());
  expect_same_bits_in_steps(program.steps.size(), inputs, gradients);
}

}  // namespace
}  // namespace shoal::detail
