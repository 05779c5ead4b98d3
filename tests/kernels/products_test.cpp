// Matrix products and convolutions.

#include <array>
#include <random>
#include <vector>

#include "backend/cpu/bf16_kernels.h"
#include "backend/cpu/registry.h"
#include "backend/cpu/winograd.h"
#include "base/numeric.h"
#include "kernels/harness.h"

namespace shoal::test {
namespace {

constexpr double kTolerance = 5e-5;

Tensor product_of(const Tensor& a, const Tensor& b) {
  Shape shape = a.layout.shape;
  const Index depth = shape.back();
  const Index rows = shape[shape.size() - 2];
  const Index columns = shape.back() = b.layout.shape.back();
  Tensor c(shape, a.layout.dtype);
  for (Index row = 0; row < c.size() / columns; ++row) {
    double* const sums = &c[row * columns];
    for (Index k = 0; k < depth; ++k) {
      const double factor = a[row * depth + k];
      const double* const terms = &b.values[(row / rows * depth + k) * columns];
      for (Index j = 0; j < columns; ++j) sums[j] += factor * terms[j];
    }
  }
  return c;
}

::testing::AssertionResult multiplies(const Tensor& a, const Tensor& b, double tolerance = kTolerance) {
  return computes("matmul", {}, {a, b}, {product_of(a, b)}, tolerance);
}

void expect_every_transposition(Index rows, Index depth, Index columns) {
  const Tensor a = random_floats({rows, depth}, 1);
  const Tensor b = random_floats({depth, columns}, 2);
  const Tensor c = product_of(a, b);
  for (const Tensor& left : {a, a.strided({1, rows})}) {
    for (const Tensor& right : {b, b.strided({1, depth})}) {
      EXPECT_TRUE(computes("matmul", {}, {left, right}, {c}, kTolerance));
    }
  }
}

TEST(Matmul, EveryEdgeOfARegisterTile) {
  for (const Index rows : {1, 2, 3, 4, 5, 6, 7, 8, 9, 13}) {
    for (const Index columns : {1, 7, 16, 17, 40, 65}) expect_every_transposition(rows, 11, columns);
  }
}

TEST(Matmul, SeveralBlocksAlongEachAxis) {
  expect_every_transposition(15, 700, 33);
  expect_every_transposition(1700, 9, 20);
  expect_every_transposition(14, 9, 1700);
  expect_every_transposition(1, 3000, 1);
  expect_every_transposition(1, 330, 300);
  EXPECT_TRUE(multiplies(random_floats({420, 330}, 1), random_floats({330, 70}, 2)));
}

TEST(Matmul, PackedBlocksOfATransposedLeftOperand) { expect_every_transposition(215, 400, 130); }

TEST(Matmul, PackedRowsThatWouldCrowdTheCache) {
  EXPECT_TRUE(multiplies(random_floats({19, 40}, 1).strided({2048, 1}), random_floats({40, 130}, 2)));
}

TEST(Matmul, SeveralTilesOfSeveralBlocks) { expect_every_transposition(1030, 257, 520); }

TEST(Matmul, ReadsAnyStrides) {
  const Tensor a = random_floats({2, 3, 7, 9}, 1);
  const Tensor b = random_floats({2, 3, 9, 19}, 2);
  EXPECT_TRUE(multiplies(a, b));
  EXPECT_TRUE(multiplies(a, b.strided({0, 0, 19, 1})));
  EXPECT_TRUE(multiplies(a.strided({9, 18, 54, 1}), b.strided({0, 0, 1, 9})));
  EXPECT_TRUE(multiplies(a.strided({0, 63, 9, 1}), b.strided({171, 0, 19, 1})));
  EXPECT_TRUE(multiplies(a.strided({-600, 200, -20, 2}), b.strided({2000, -600, -60, 3})));
  EXPECT_TRUE(multiplies(a.strided({21, 7, 1, 0}), b.strided({27, 9, 1, 0})));
  EXPECT_TRUE(multiplies(a, random_floats({2, 3, 9, 1}, 3)));
}

Tensor rounded_to_bf16(Tensor x) {
  for (double& value : x.values)
    value = detail::bf16_to_float(detail::float_to_bf16(static_cast<float>(value)));
  return x;
}

::testing::AssertionResult multiplies_rounded(const Tensor& a, const Tensor& b) {
  return computes("matmul", {{"operands", DType::bf16}}, {a, b},
                  {product_of(rounded_to_bf16(a), rounded_to_bf16(b))}, kTolerance);
}

TEST(Matmul, RoundsOperandsToBf16) {
  for (const auto [rows, depth, columns] : {std::array<Index, 3>{1, 1, 1},
                                            {2, 37, 1},
                                            {7, 64, 17},
                                            {5, 0, 3},
                                            {135, 671, 130},
                                            {129, 33, 5},
                                            {192, 64, 65}}) {
    const Tensor a = random_floats({rows, depth}, 1);
    const Tensor b = random_floats({depth, columns}, 2);
    EXPECT_TRUE(multiplies_rounded(a, b));
    EXPECT_TRUE(multiplies_rounded(a.strided({1, rows}), b.strided({1, depth})));
  }
  EXPECT_TRUE(multiplies_rounded(random_floats({2, 7, 9}, 1).strided({-200, 20, 2}),
                                 random_floats({2, 9, 19}, 2).strided({0, 19, 1})));
  EXPECT_TRUE(multiplies_rounded(random_floats({131, 9}, 1).strided({-20, 2}), random_floats({9, 70}, 2)));
}

TEST(Matmul, AnEmptySumIsZero) { EXPECT_TRUE(multiplies(Tensor({2, 3, 0}), Tensor({2, 0, 5}))); }

TEST(Matmul, OtherDtypes) {
  EXPECT_TRUE(multiplies(random_floats({5, 9}, 1, DType::f64),
                         random_floats({9, 4}, 2, DType::f64).strided({1, 9}), 1e-14));
  for (const DType dtype : {DType::i32, DType::i64}) {
    EXPECT_TRUE(multiplies(random_integers({2, 5, 9}, 1, dtype, -99, 99),
                           random_integers({2, 9, 4}, 2, dtype, -99, 99)));
  }
  const Tensor large({1, 1}, DType::i32, {65537});
  EXPECT_TRUE(computes("matmul", {}, {large, large}, {Tensor({1, 1}, DType::i32, {131073})}));
}

struct Convolution {
  Shape x;
  Shape weights;
  Shape stride{1, 1};
  Shape dilation{1, 1};
  Shape padding{0, 0, 0, 0};

  [[nodiscard]] Index places(int axis) const {
    const Index room =
        x[1 + axis] + padding[2 * axis] + padding[2 * axis + 1] - (weights[axis] - 1) * dilation[axis];
    return room <= 0 ? 0 : (room - 1) / stride[axis] + 1;
  }
  [[nodiscard]] Shape y() const { return {x[0], places(0), places(1), weights[3]}; }
  [[nodiscard]] Index groups() const { return x[3] / weights[2]; }
  [[nodiscard]] detail::Attributes attributes() const {
    return {{"stride", stride}, {"dilation", dilation}, {"padding", padding}, {"groups", groups()}};
  }

  /// Calls term(x index, weight index, y index) for every product in the definition.
  template <class Term>
  void for_each_term(const Term& term) const {
    const Shape out = y();
    const Index outputs = weights[3];
    const Index group_outputs = outputs / groups();
    const Index depth = weights[2];
    for (Index pixel = 0; pixel < out[0] * out[1] * out[2]; ++pixel) {
      for (Index tap = 0; tap < weights[0] * weights[1]; ++tap) {
        const Index row = pixel / out[2] % out[1] * stride[0] + tap / weights[1] * dilation[0] - padding[0];
        const Index column = pixel % out[2] * stride[1] + tap % weights[1] * dilation[1] - padding[2];
        if (row < 0 || row >= x[1] || column < 0 || column >= x[2]) continue;
        const Index source = ((pixel / (out[1] * out[2]) * x[1] + row) * x[2] + column) * x[3];
        for (Index o = 0; o < outputs; ++o) {
          for (Index i = 0; i < depth; ++i)
            term(source + o / group_outputs * depth + i, (tap * depth + i) * outputs + o,
                 pixel * outputs + o);
        }
      }
    }
  }
};

void expect_all_three(const Convolution& c, bool in_bf16 = false) {
  const auto draw = [&](const Shape& shape, unsigned seed) {
    return in_bf16 ? rounded_to_bf16(random_floats(shape, seed)) : random_floats(shape, seed);
  };
  const Tensor x = draw(c.x, 1);
  const Tensor w = draw(c.weights, 2);
  const Tensor dy = draw(c.y(), 3);
  Tensor y(c.y());
  Tensor dx(c.x);
  Tensor dw(c.weights);
  c.for_each_term([&](Index i, Index j, Index k) {
    y[k] += x[i] * w[j];
    dx[i] += dy[k] * w[j];
    dw[j] += x[i] * dy[k];
  });
  const detail::Attributes attributes =
      in_bf16 ? c.attributes().with("operands", DType::bf16) : c.attributes();
  SCOPED_TRACE("stride " + to_string(c.stride) + ", dilation " + to_string(c.dilation) + ", padding " +
               to_string(c.padding));
  if (y.size() > 0) {
    EXPECT_TRUE(computes("conv", attributes, {x, w}, {y}));
  }
  if (dx.size() > 0) {
    EXPECT_TRUE(computes("conv_input_grad", attributes.with("size", Shape{c.x[1], c.x[2]}), {dy, w}, {dx}));
  }
  EXPECT_TRUE(computes("conv_weight_grad", attributes.with("size", Shape{c.weights[0], c.weights[1]}),
                       {x, dy}, {dw}, 1e-4));
}

TEST(Conv, RandomGeometries) {
  std::mt19937 generator(7);
  const auto pick = [&](Index low, Index high) {
    return low + static_cast<Index>(generator() % (high - low + 1));
  };
  for (int trial = 0; trial < 80; ++trial) {
    const Index groups = pick(1, 3);
    const Index depth = pick(1, 4);
    expect_all_three({.x = {pick(1, 3), pick(1, 9), pick(1, 9), groups * depth},
                      .weights = {pick(1, 3), pick(1, 4), depth, groups * pick(1, 10)},
                      .stride = {pick(1, 3), pick(1, 4)},
                      .dilation = {pick(1, 3), pick(1, 2)},
                      .padding = {pick(0, 3), pick(0, 3), pick(0, 3), pick(0, 3)}});
  }
}

TEST(Conv, ManyImagesInAPatchAndManyPatches) {
  expect_all_three({.x = {101, 7, 7, 2}, .weights = {3, 3, 2, 5}, .padding = {1, 1, 1, 1}});
  expect_all_three({.x = {23, 11, 13, 2}, .weights = {3, 2, 2, 3}, .stride = {2, 3}});
}

TEST(Conv, LargeImagesAreCutIntoBands) {
  expect_all_three({.x = {2, 50, 45, 1}, .weights = {3, 3, 1, 4}, .padding = {1, 1, 1, 1}});
  expect_all_three(
      {.x = {1, 101, 91, 2}, .weights = {3, 3, 2, 2}, .stride = {2, 2}, .padding = {0, 1, 1, 0}});
  expect_all_three({.x = {2, 3, 2500, 1}, .weights = {2, 3, 1, 2}, .stride = {2, 1}});
}

TEST(Conv, ManyChannels) {
  expect_all_three({.x = {2, 4, 4, 50}, .weights = {3, 3, 50, 70}, .padding = {1, 1, 1, 1}});
}

void expect_all_three_by_winograd(const Convolution& c, bool has_few_tiles = false) {
  using enum detail::cpu::ConvolutionKind;
  const auto window = detail::cpu::Window::of(c.attributes(), c.x, c.y(), c.weights);
  for (const auto kind : {forward, input_gradient, weight_gradient}) {
    const auto op = detail::cpu::WinogradOp::if_it_pays(kind, window, c.x, c.y());
    ASSERT_TRUE(op.has_value());
    EXPECT_EQ(op->has_few_tiles, has_few_tiles && kind != weight_gradient);
  }
  expect_all_three(c);
}

TEST(Conv, WinogradTilesOverEveryKindOfEdge) {
  for (const Shape& padding : {Shape{1, 1, 1, 1}, Shape{0, 0, 0, 0}, Shape{3, 0, 2, 1}}) {
    expect_all_three_by_winograd({.x = {5, 8, 10, 32}, .weights = {3, 3, 32, 32}, .padding = padding});
    expect_all_three_by_winograd({.x = {4, 9, 7, 35}, .weights = {3, 3, 35, 33}, .padding = padding});
  }
}

TEST(Conv, WinogradWithSeveralBlocksOfWeights) {
  expect_all_three_by_winograd({.x = {6, 6, 6, 70}, .weights = {3, 3, 70, 131}, .padding = {1, 1, 1, 1}});
}

TEST(Conv, WinogradWithFewTilesAndSlicesOfManyChannels) {
  expect_all_three_by_winograd({.x = {13, 4, 4, 130}, .weights = {3, 3, 130, 147}, .padding = {1, 1, 1, 1}},
                               true);
  expect_all_three_by_winograd({.x = {21, 4, 5, 128}, .weights = {3, 3, 128, 129}, .padding = {1, 1, 0, 1}},
                               true);
}

TEST(Conv, WinogradKeepsANanWithinItsWindows) {
  const Convolution c{.x = {2, 9, 9, 32}, .weights = {3, 3, 32, 32}, .padding = {1, 1, 1, 1}};
  expect_all_three_by_winograd(c);
  Tensor x = random_floats(c.x, 1);
  x[(4 * 9 + 3) * 32] = kNaN;
  const Tensor w = random_floats(c.weights, 2);
  Tensor y(c.y());
  c.for_each_term([&](Index i, Index j, Index k) { y[k] += x[i] * w[j]; });
  EXPECT_TRUE(computes("conv", c.attributes(), {x, w}, {y}));
}

TEST(Conv, RoundsOperandsToBf16WhereThatIsFaster) {
  for (const Convolution& c :
       {Convolution{
            .x = {3, 7, 6, 32}, .weights = {3, 3, 32, 96}, .dilation = {1, 2}, .padding = {1, 1, 1, 1}},
        {.x = {2, 9, 9, 128}, .weights = {2, 3, 64, 64}, .stride = {2, 2}},
        {.x = {5, 32, 48, 3}, .weights = {16, 16, 3, 64}, .stride = {16, 16}}}) {
    // Operands that rounding leaves alone give one result on every instruction set.
    expect_all_three(c, true);
  }
  const Convolution c{.x = {1, 4, 4, 32}, .weights = {1, 1, 32, 32}};
  const detail::KernelSpec spec{"conv",
                                c.attributes().with("operands", DType::bf16),
                                {Tensor(c.x).layout, Tensor(c.weights).layout},
                                {{DType::f32, c.y()}}};
  const std::vector<float> operand(32 * 32, 1 + 0x1p-10F);
  std::vector<float> y(4 * 4 * 32);
  const auto* const bytes = reinterpret_cast<const std::byte*>(operand.data());
  detail::cpu::find_kernel("conv")->bind(spec)->run({std::array{bytes, bytes},
                                                     std::array{reinterpret_cast<std::byte*>(y.data())},
                                                     nullptr,
                                                     {detail::Team(), {}}});
  EXPECT_EQ(y[0] == 32, detail::cpu::has_bf16_products());
}

TEST(Conv, Depthwise) {
  for (const Index channels : {2, 16, 75}) {
    expect_all_three({.x = {3, 6, 7, channels},
                      .weights = {3, 3, 1, channels},
                      .stride = {1, 2},
                      .padding = {1, 1, 1, 1}});
  }
}

TEST(Conv, EmptyInputs) {
  expect_all_three({.x = {0, 5, 5, 2}, .weights = {3, 3, 2, 4}});
  expect_all_three({.x = {2, 0, 5, 2}, .weights = {1, 3, 2, 4}, .padding = {1, 1, 0, 0}});
}

}  // namespace
}  // namespace shoal::test
