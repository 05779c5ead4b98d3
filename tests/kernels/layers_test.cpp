// Pooling, normalisation and the loss, each with its gradient.

#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/harness.h"

namespace shoal::test {
namespace {

void expect_pooling(const Tensor& x, const Shape& window, const Shape& stride, const Shape& padding) {
  const Index height = (x.extent(1) + padding[0] + padding[1] - window[0]) / stride[0] + 1;
  const Index width = (x.extent(2) + padding[2] + padding[3] - window[1]) / stride[1] + 1;
  const Index channels = x.extent(3);
  const Tensor dy = random_floats({x.extent(0), height, width, channels}, 2);
  Tensor maxima(dy.layout.shape);
  Tensor sums(dy.layout.shape);
  Tensor choices(dy.layout.shape, DType::i32);
  Tensor d_maxima(x.layout.shape);
  Tensor d_sums(x.layout.shape);
  for (Index out = 0; out < dy.size(); ++out) {
    const Index pixel = out / channels;
    Index best = -1;
    double place = 0;
    for (Index tap = 0; tap < window[0] * window[1]; ++tap) {
      const Index row = pixel / width % height * stride[0] + tap / window[1] - padding[0];
      const Index column = pixel % width * stride[1] + tap % window[1] - padding[2];
      if (row < 0 || row >= x.extent(1) || column < 0 || column >= x.extent(2)) continue;
      const Index in =
          ((pixel / (width * height) * x.extent(1) + row) * x.extent(2) + column) * channels + out % channels;
      sums[out] += x[in];
      d_sums[in] += dy[out];
      if (best < 0 || (!std::isnan(x[best]) && !(x[in] <= x[best]))) {
        best = in;
        choices[out] = place;
      }
      ++place;
    }
    maxima[out] = x[best];
    d_maxima[best] += dy[out];
  }
  const detail::Attributes attributes{{"window", window}, {"stride", stride}, {"padding", padding}};
  EXPECT_TRUE(computes("max_pool", attributes, {x}, {maxima}, 0));
  EXPECT_TRUE(computes("max_pool_grad", attributes, {x, maxima, dy}, {d_maxima}));
  EXPECT_TRUE(computes("sum_pool", attributes, {x}, {sums}));
  const detail::Attributes backwards = attributes.with("size", Shape{x.extent(1), x.extent(2)});
  EXPECT_TRUE(computes("sum_pool_grad", backwards, {dy}, {d_sums}));
  EXPECT_TRUE(computes("max_unpool", backwards, {dy, choices}, {d_maxima}));
  const Tensor bias = random_integers({channels}, 3, DType::f32, -9, 9);
  for (Index out = 0; out < dy.size(); ++out) {
    maxima[out] += bias[out % channels];
    if (maxima[out] <= 0) maxima[out] = 0;
    if (!(maxima[out] > 0)) choices[out] = -1;
  }
  EXPECT_TRUE(computes("max_pool_choose", attributes, {x, bias}, {maxima, choices}, 0));
}

TEST(Pool, TiesNaNPaddingOverlapsAndGaps) {
  for (const Shape& shape : {Shape{2, 6, 8, 1}, Shape{3, 7, 9, 19}, Shape{20, 8, 8, 32}}) {
    // Few distinct values make ties, and negative ones show padding that counts as zero.
    Tensor x = random_integers(shape, 1, DType::f32, -4, -1);
    x[x.size() / 2] = kNaN;
    expect_pooling(x, {2, 2}, {2, 2}, {0, 0, 0, 0});
    expect_pooling(x, {2, 2}, {2, 2}, {0, 1, 0, 1});
    expect_pooling(x, {3, 3}, {2, 1}, {1, 1, 2, 0});
    expect_pooling(x, {1, 2}, {2, 3}, {0, 0, 0, 0});
  }
}

void expect_normalization(const Tensor& x, bool centered, double tolerance) {
  constexpr double kEpsilon = 1e-3;
  const Index width = x.extent(1);
  const auto count = static_cast<double>(width);
  const Tensor scale = random_floats({width}, 2);
  const Tensor bias = centered ? random_floats({width}, 3) : Tensor({width});
  const Tensor dy = random_floats(x.layout.shape, 4);
  Tensor y(x.layout.shape);
  Tensor dx(x.layout.shape);
  Tensor d_scale({width});
  Tensor d_bias({width});
  for (Index row = 0; row < x.size(); row += width) {
    double mean = 0;
    double variance = kEpsilon;
    for (Index j = 0; centered && j < width; ++j) mean += x[row + j] / count;
    for (Index j = 0; j < width; ++j) variance += std::pow(x[row + j] - mean, 2) / count;
    double d_mean = 0;
    double d_variance = 0;
    for (Index j = 0; j < width; ++j) {
      const double z = (x[row + j] - mean) / std::sqrt(variance);
      y[row + j] = z * scale[j] + bias[j];
      d_scale[j] += dy[row + j] * z;
      d_bias[j] += dy[row + j];
      dx[row + j] = dy[row + j] * scale[j] / std::sqrt(variance);
      d_mean -= centered ? dx[row + j] : 0;
      d_variance -= dy[row + j] * scale[j] * z / (2 * variance);
    }
    for (Index j = 0; j < width; ++j) dx[row + j] += (d_mean + 2 * (x[row + j] - mean) * d_variance) / count;
  }
  const detail::Attributes attributes{{"epsilon", kEpsilon}};
  if (centered) {
    EXPECT_TRUE(computes("layer_norm", attributes, {x, scale, bias}, {y}, tolerance));
    EXPECT_TRUE(computes("layer_norm_grad", attributes, {x, scale, dy}, {dx, d_scale, d_bias}, tolerance));
  } else {
    EXPECT_TRUE(computes("rms_norm", attributes, {x, scale}, {y}, tolerance));
    EXPECT_TRUE(computes("rms_norm_grad", attributes, {x, scale, dy}, {dx, d_scale}, tolerance));
  }
}

TEST(Norm, ValuesAndGradients) {
  for (const Shape& shape : {Shape{3, 1}, Shape{5, 7}, Shape{2, 128}, Shape{500, 150}, Shape{0, 5}}) {
    for (const bool centered : {true, false}) expect_normalization(random_floats(shape, 1), centered, 2e-5);
  }
}

TEST(Norm, ALargeMeanDoesNotCancelTheVariance) {
  expect_normalization(random_integers({4, 70}, 1, DType::f32, 10000, 10009), true, 1e-3);
}

void expect_cross_entropy(const Tensor& logits, const Tensor& labels) {
  const Index classes = logits.extent(1);
  const Tensor weights = random_floats(labels.layout.shape, 3);
  Tensor losses(labels.layout.shape);
  Tensor gradient(logits.layout.shape);
  for (Index row = 0; row < labels.size(); ++row) {
    const double* const x = &logits.values[row * classes];
    const auto label = static_cast<Index>(labels[row]);
    double total = 0;
    for (Index j = 0; j < classes; ++j) total += std::exp(x[j] - x[label]);
    losses[row] = std::log(total);
    for (Index j = 0; j < classes; ++j)
      gradient[row * classes + j] = weights[row] * (std::exp(x[j] - x[label]) / total - (j == label ? 1 : 0));
  }
  EXPECT_TRUE(computes("softmax_cross_entropy", {}, {logits, labels}, {losses}));
  EXPECT_TRUE(computes("softmax_cross_entropy_grad", {}, {logits, labels, weights}, {gradient}));
}

TEST(CrossEntropy, ValuesAndGradients) {
  for (const Shape& shape : {Shape{3, 1}, Shape{9, 10}, Shape{600, 65}, Shape{2, 5000}}) {
    expect_cross_entropy(random_floats(shape, 1),
                         random_integers({shape[0]}, 2, DType::i32, 0, shape[1] - 1));
  }
}

TEST(CrossEntropy, ExtremeLogits) {
  expect_cross_entropy(
      Tensor({4, 3}, DType::f32, {1e6, 1e6 + 1, 1e6 - 300, -500, -501, -502, 0, -kInfinity, 1, 0, kNaN, 1}),
      Tensor({4}, DType::i32, {2, 0, 2, 0}));
}

}  // namespace
}  // namespace shoal::test
