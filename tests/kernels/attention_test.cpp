// Attention and its gradient.

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>
#include <vector>

#include "kernels/harness.h"
#include "shoal/random.h"

namespace shoal::test {
namespace {

/// The attributes and the operands of one attention.
struct AttentionCall {
  Tensor q, k, v;
  double scale = 0.7;
  bool causal = false;
  Shape band{};
  std::optional<Tensor> mask{}, bias{};
  double dropout = 0;
  bool in_bf16 = false;

  [[nodiscard]] Tensor dropout_keys() const {
    return random_integers({q.extent(0), q.extent(2), 1, 2}, 5, DType::u32, 0, 0xffffffff);
  }

  [[nodiscard]] detail::Attributes attributes() const {
    detail::Attributes all{{"scale", scale}, {"causal", causal}};
    if (!band.empty()) all = all.with("band", band);
    if (in_bf16) all = all.with("operands", DType::bf16);
    if (mask) all = all.with("mask", true);
    if (bias) all = all.with("bias", true);
    return dropout > 0 ? all.with("dropout", dropout) : all;
  }

  [[nodiscard]] std::vector<Tensor> operands() const {
    std::vector<Tensor> all{q, k, v};
    if (mask) all.push_back(*mask);
    if (bias) all.push_back(*bias);
    if (dropout > 0) all.push_back(dropout_keys());
    return all;
  }
};

/// The place of (example, head, query, key) in a tensor that broadcasts.
Index place_in(const Tensor& x, const Shape& at) {
  Index place = 0;
  for (int axis = 0; axis < 4; ++axis) place = place * x.extent(axis) + at[axis] % x.extent(axis);
  return place;
}

/// The factors by which dropout scales the weights of one query.
std::vector<double> dropout_factors(const AttentionCall& call, Index head, Index query) {
  std::vector<double> factors(call.k.extent(1), 1);
  if (call.dropout == 0) return factors;
  const Tensor keys = call.dropout_keys();
  std::vector<std::uint32_t> counters;
  for (std::uint32_t key = 0; key < factors.size(); ++key)
    counters.insert(counters.end(), {static_cast<std::uint32_t>(query / 4), key});
  const Array key =
      array({static_cast<std::uint32_t>(keys[2 * head]), static_cast<std::uint32_t>(keys[2 * head + 1])});
  const auto words =
      random::threefry_2x32(key, Array(counters, {call.k.extent(1), 2})).to_vector<std::uint32_t>();
  for (std::size_t s = 0; s < factors.size(); ++s) {
    const std::uint32_t draw = words[2 * s + query / 2 % 2] >> (query % 2 * 16) & 0xFFFF;
    factors[s] = draw < std::round(call.dropout * 65536) ? 0 : 1 / (1 - call.dropout);
  }
  return factors;
}

struct AttentionResults {
  Tensor out, log_sums, dq, dk, dv, d_bias;
};

/// Adds the share of query `i` of one head to `r`.
void attend(const AttentionCall& call, const Tensor& d_out, Index example, Index head, Index i,
            AttentionResults& r) {
  const auto& [q, k, v, scale, causal, band, mask, bias, dropout, in_bf16] = call;
  const Index queries = q.extent(1);
  const Index keys = k.extent(1);
  const Index depth = q.extent(3);
  const Index width = v.extent(3);
  const Index query = (example * queries + i) * q.extent(2) + head;
  const Index key_head = head / (q.extent(2) / k.extent(2));
  const auto key = [&](Index s) { return (example * keys + s) * k.extent(2) + key_head; };
  const std::vector<double> factors = dropout_factors(call, example * q.extent(2) + head, i);
  std::vector<double> scores(keys, -kInfinity);
  std::vector<double> d_weights(keys);
  double largest = std::numeric_limits<float>::lowest();
  for (Index s = 0; s < keys; ++s) {
    const Shape at{example, head, i, s};
    if ((causal && s - i > keys - queries) || (!band.empty() && (s - i < band[0] || s - i > band[1])) ||
        (mask && (*mask)[place_in(*mask, at)] == 0))
      continue;
    scores[s] = bias ? (*bias)[place_in(*bias, at)] : 0;
    for (Index d = 0; d < depth; ++d) scores[s] += q[query * depth + d] * k[key(s) * depth + d] * scale;
    for (Index d = 0; d < width; ++d)
      d_weights[s] += d_out[query * width + d] * v[key(s) * width + d] * factors[s];
    largest = std::max(largest, scores[s]);
  }
  double total = 0;
  double weighted = 0;
  for (Index s = 0; s < keys; ++s) {
    total += std::exp(scores[s] - largest);
    weighted += std::exp(scores[s] - largest) * d_weights[s];
  }
  const Index row = (example * q.extent(2) + head) * r.log_sums.extent(2) + i;
  r.log_sums[row] = largest;
  r.log_sums[bias ? row + queries : row] += std::log(total);
  for (Index s = 0; s < keys && total > 0; ++s) {
    const double weight = std::exp(scores[s] - largest) / total;
    const double d_score = weight * (d_weights[s] - weighted / total);
    if (bias) r.d_bias[place_in(r.d_bias, {example, head, i, s})] += d_score;
    for (Index d = 0; d < width; ++d) {
      r.out[query * width + d] += weight * factors[s] * v[key(s) * width + d];
      r.dv[key(s) * width + d] += weight * factors[s] * d_out[query * width + d];
    }
    for (Index d = 0; d < depth; ++d) {
      r.dq[query * depth + d] += d_score * scale * k[key(s) * depth + d];
      r.dk[key(s) * depth + d] += d_score * scale * q[query * depth + d];
    }
  }
}

void expect_attention(const AttentionCall& call, double tolerance = 2e-5) {
  const Index examples = call.q.extent(0);
  const Index queries = call.q.extent(1);
  const Index heads = call.q.extent(2);
  const Tensor d_out = random_floats({examples, queries, heads, call.v.extent(3)}, 4);
  AttentionResults r{
      Tensor(d_out.layout.shape),
      Tensor({examples, heads, (call.bias ? 2 : 1) * queries}),
      Tensor(call.q.layout.shape),
      Tensor(call.k.layout.shape),
      Tensor(call.v.layout.shape),
      Tensor(call.bias ? Shape{examples, heads, call.bias->extent(2), call.bias->extent(3)} : Shape{})};
  for (Index index = 0; index < examples * heads * queries; ++index)
    attend(call, d_out, index / (heads * queries), index / queries % heads, index % queries, r);

  std::vector<Tensor> operands = call.operands();
  EXPECT_TRUE(computes("attention", call.attributes(), operands, {r.out, r.log_sums}, tolerance));
  operands.insert(operands.end(), {r.out, r.log_sums, d_out});
  EXPECT_TRUE(computes("attention_grad", call.attributes(), operands, {r.dq, r.dk, r.dv}, tolerance));
  if (!call.bias) return;
  EXPECT_TRUE(computes("attention_grad", call.attributes().with("bias_gradient", true), operands,
                       {r.dq, r.dk, r.dv, r.d_bias}, tolerance));
}

void expect_attention(const Tensor& q, const Tensor& k, const Tensor& v, double scale,
                      double tolerance = 2e-5) {
  for (const bool causal : {false, true}) {
    SCOPED_TRACE(causal ? "causal" : "not causal");
    expect_attention({q, k, v, scale, causal}, tolerance);
  }
}

void expect_attention(const Shape& query_shape, Index keys, double scale = 0.7, double tolerance = 2e-5) {
  Shape key_shape = query_shape;
  key_shape[1] = keys;
  expect_attention(random_floats(query_shape, 1), random_floats(key_shape, 2), random_floats(key_shape, 3),
                   scale, tolerance);
}

TEST(Attention, WithinOneBlock) {
  expect_attention({2, 1, 3, 5}, 1);
  expect_attention({2, 7, 3, 20}, 7);
  expect_attention({1, 32, 2, 32}, 32);
}

TEST(Attention, SeveralBlocksAndTasks) {
  expect_attention({2, 70, 2, 9}, 70);
  expect_attention({1, 530, 1, 2}, 530);
}

TEST(Attention, MoreKeysThanQueries) {
  expect_attention({2, 1, 2, 8}, 40);
  expect_attention({1, 37, 2, 4}, 300);
}

TEST(Attention, QueriesThatSeeNoKeyGiveZeros) {
  expect_attention({1, 75, 2, 4}, 30);
  expect_attention({1, 3, 2, 4}, 0);
}

TEST(Attention, NoQueries) { expect_attention({1, 0, 2, 4}, 5); }

TEST(Attention, ScoresBeyondTheRangeOfExp) {
  expect_attention({1, 40, 1, 4}, 40, 100, 1e-3);
  expect_attention({1, 40, 1, 4}, 40, -100, 1e-3);
}

TEST(Attention, ReadsSlicesOfOneProjectionAndSharedHeads) {
  const Shape shape{2, 35, 3, 8};
  const Shape slice{2520, 72, 8, 1};
  expect_attention(random_floats(shape, 1).strided(slice), random_floats(shape, 2).strided(slice),
                   random_floats(shape, 3).strided({280, 8, 0, 1}), 0.7);
}

/// Two examples, whose four heads share two key heads, and whose values are wider than their keys.
AttentionCall grouped(Index queries, Index keys) {
  return {random_floats({2, queries, 4, 3}, 1), random_floats({2, keys, 2, 3}, 2),
          random_floats({2, keys, 2, 5}, 3)};
}

TEST(Attention, GroupedQueries) {
  expect_attention(grouped(37, 41));
  expect_attention(grouped(1, 41));
}

TEST(Attention, Windows) {
  for (const Shape& band :
       {Shape{-9, 0}, Shape{-40, 3}, Shape{0, 0}, Shape{50, 200}, Shape{-200, -60}, Shape{5, 4}}) {
    SCOPED_TRACE(to_string(band));
    AttentionCall call = grouped(70, 75);
    call.band = band;
    expect_attention(call);
  }
  const Tensor x = random_floats({1, 530, 1, 2}, 1);
  expect_attention({.q = x, .k = x, .v = x, .band = {-150, 7}});
}

TEST(Attention, MasksThatAreBroadcastOrStrided) {
  const auto flags = [](const Shape& shape) { return random_integers(shape, 6, DType::boolean, 0, 1); };
  for (const Tensor& mask :
       {flags({2, 4, 37, 41}), flags({2, 1, 1, 41}), flags({1, 4, 37, 1}),
        flags({1, 1, 37, 41}).strided({0, 0, 1, 37}), Tensor({1, 1, 1, 1}, DType::boolean)}) {
    SCOPED_TRACE(to_string(mask.layout));
    AttentionCall call = grouped(37, 41);
    call.mask = mask;
    expect_attention(call);
  }
}

/// A weight of 0 would not hide a value that is NaN, but skipping its key does.
void expect_only_keys_read(AttentionCall call, Index first, Index end) {
  const Tensor d_out({1, 5, 1, 1});
  AttentionResults r{d_out, Tensor({1, 1, 5}), call.q, call.k, call.v, Tensor(Shape{})};
  for (Index query = 0; query < 5; ++query) attend(call, d_out, 0, 0, query, r);
  for (Index key = 0; key < call.v.size(); ++key) {
    if (key < first || key >= end) call.v[key] = kNaN;
  }
  EXPECT_TRUE(computes("attention", call.attributes(), call.operands(), {r.out, r.log_sums}));
}

TEST(Attention, SkipsPaddingAndWhatLiesOutsideAWindow) {
  const Tensor q = random_floats({1, 5, 1, 1}, 1);
  const Tensor k = random_floats({1, 60, 1, 1}, 2);
  Tensor padding({1, 1, 1, 60}, DType::boolean);
  std::fill_n(padding.values.begin() + 7, 30, 1);
  expect_only_keys_read({.q = q, .k = k, .v = k, .mask = padding}, 7, 37);
  expect_only_keys_read({.q = q, .k = k, .v = k, .band = {20, 30}}, 20, 35);
}

TEST(Attention, OneQueryOverAMaskedCache) {
  AttentionCall call = grouped(1, 41);
  call.mask = random_integers({2, 1, 1, 41}, 6, DType::boolean, 0, 1);
  expect_attention(call);
}

TEST(Attention, Biases) {
  for (const Shape& shape : {Shape{1, 4, 37, 70}, Shape{2, 1, 1, 70}, Shape{2, 4, 37, 1}}) {
    SCOPED_TRACE(to_string(shape));
    AttentionCall call = grouped(37, 70);
    call.bias = random_floats(shape, 7);
    call.causal = shape[0] == 2;
    expect_attention(call);
  }
}

TEST(Attention, ABiasThatHidesOrDrownsAWholeRow) {
  AttentionCall call = grouped(3, 2);
  call.bias = Tensor({1, 1, 3, 2}, DType::f32, {-kInfinity, -kInfinity, -0x1p100, -0x1p100, 0, -kInfinity});
  expect_attention(call);
}

TEST(Attention, DropoutIsTheSameInBothPasses) {
  AttentionCall call = grouped(38, 150);
  call.dropout = 0.4;
  expect_attention(call);
  call.band = {20, 140};
  call.mask = random_integers({2, 1, 1, 150}, 6, DType::boolean, 0, 1);
  call.bias = random_floats({1, 4, 38, 150}, 7);
  expect_attention(call);
}

TEST(Attention, InBf16IsCloseAndHasTheSameBitsOnAnyTeam) {
  for (const auto& [queries, keys] : {std::pair<Index, Index>{1, 40}, {70, 70}, {37, 300}, {75, 30}}) {
    for (const bool causal : {false, true}) {
      AttentionCall call = grouped(queries, keys);
      call.causal = causal;
      call.in_bf16 = true;
      expect_attention(call, 0.02);
    }
  }
}

}  // namespace
}  // namespace shoal::test
