// Seeded random programs, held to the same properties as single ops. They exercise what no single op does:
// fusion, chains of views, shared values, and buffers that the memory planner reuses.

#include <algorithm>
#include <array>
#include <random>

#include <gtest/gtest.h>

#include "ops/properties.h"
#include "shoal/core.h"

namespace shoal::test {
namespace {

/// Makes up a program while it runs it. Every choice depends on the seed and on shapes alone, so one seed
/// gives one program under every transform and for every dtype.
class RandomProgram {
 public:
  RandomProgram(unsigned seed, Arrays inputs) : random_(seed), values_(std::move(inputs)) {}

  Arrays run(bool with_products) {
    for (int steps = 4 + below(24); steps > 0; --steps) {
      const Array result = step(with_products);
      if (result.size() <= kMaxElements && result.ndim() <= kMaxRank) values_.push_back(result);
    }
    return {values_.back(), recent(), any_value()};
  }

 private:
  static constexpr std::int64_t kMaxElements = 40000;
  static constexpr int kMaxRank = 4;

  int below(std::int64_t count) { return static_cast<int>(random_() % static_cast<std::uint64_t>(count)); }
  Array any_value() { return values_[below(std::ssize(values_))]; }
  Array recent() { return values_[values_.size() - 1 - below(3)]; }
  Array with_an_axis(const Array& x) { return x.ndim() > 0 ? x : reshape(x, {1}); }

  /// Some value that broadcasts with `x`, which may be `x` itself.
  Array partner_of(const Array& x) {
    for (int attempt = 0; attempt < 8; ++attempt) {
      Array other = any_value();
      if (common_shape(x.shape(), other.shape())) return other;
    }
    return x;
  }

  Array step(bool with_products) {
    const Array x = below(4) == 0 ? any_value() : recent();
    const int kind = below(20);
    if (kind < 4) return unary(x);
    if (kind < 10) return binary(x, partner_of(x));
    if (kind < 14) return view(with_an_axis(x));
    if (kind < 16) return reduction(with_an_axis(x));
    if (kind < 18) return copy(with_an_axis(x));
    if (kind < 19 || !with_products) return nested(with_an_axis(x));
    return product(with_an_axis(x));
  }

  // Values stay near 1, where finite differences are accurate.
  Array unary(const Array& x) {
    using Unary = Array (*)(const Array&);
    constexpr std::array<Unary, 10> kOps{
        tanh,
        sin,
        sigmoid,
        gelu,
        relu,
        operator-,
        [](const Array& v) { return 0.5 * v + 0.25; },
        [](const Array& v) { return exp(-square(v)); },
        [](const Array& v) { return log(1 + square(v)); },
        [](const Array& v) { return (v + 0) * 1 / 1; },
    };
    return kOps[below(kOps.size())](x);
  }

  Array binary(const Array& x, const Array& y) {
    using Binary = Array (*)(const Array&, const Array&);
    constexpr std::array<Binary, 7> kOps{
        operator+,
        operator-,
        maximum,
        [](const Array& a, const Array& b) { return a * tanh(b); },
        [](const Array& a, const Array& b) { return a / (1 + square(b)); },
        [](const Array& a, const Array& b) { return where(a > 0.3, b, a); },
        [](const Array& a, const Array& b) { return a + astype((a < 0.7) & (b > -0.6), a.dtype()); },
    };
    return kOps[below(kOps.size())](x, y);
  }

  Array view(const Array& x) {
    const int axis = below(x.ndim());
    const int other_axis = below(x.ndim());
    const int start = below(x.shape(axis));
    switch (below(7)) {
      case 0:
        return moveaxis(x, axis, other_axis);
      case 1:
        return flip(x, axis);
      case 2:
        return slice_in_dim(x, start / 2, x.shape(axis), axis, 1 + below(2));
      case 3:
        return reshape(x, {-1, x.shape(axis)});
      case 4:
        return expand_dims(x, axis);
      case 5:
        return broadcast_to(expand_dims(x, axis), spliced(x.shape(), axis, {2, x.shape(axis)}));
      default:
        return x[below(x.shape(0))];
    }
  }

  Array reduction(const Array& x) {
    const int axis = below(x.ndim());
    const bool keepdims = below(2) == 0;
    switch (below(5)) {
      case 0:
        return mean(x, axis, keepdims);
      case 1:
        return max(x, axis, keepdims);
      case 2:
        return softmax(x, axis);
      case 3:
        return cumsum(x, axis, keepdims) / x.shape(axis);
      default:
        return mean(x);
    }
  }

  Array copy(const Array& x) {
    const int axis = below(x.ndim());
    const Array rows = (arange(3) * 5 + below(7)) % x.shape(axis);
    switch (below(5)) {
      case 0:
        return concatenate({x, unary(x)}, axis);
      case 1:
        return pad(x, {x.shape().size(), {1, below(2)}}, 0.5);
      case 2:
        return take(x, rows, axis);
      case 3:
        return scatter_add(x, rows, sin(take(x, flip(rows, 0), axis)), axis);
      default:
        return dynamic_update_slice(x, cos(slice_in_dim(x, 0, 1, axis)), Arrays(x.shape().size(), rows[1]));
    }
  }

  /// Ops that hold a graph of their own, here one that captures a value from outside.
  Array nested(const Array& x) {
    const Array captured = mean(any_value());
    const auto body = [&](const Array& v) { return sin(v) * tanh(captured); };
    switch (below(4)) {
      case 0:
        return remat(body)(x);
      case 1:
        return jit(body)(x);
      case 2:
        return cond(captured > 0.05, body, [](const Array& v) { return v; }, x);
      default:
        if (x.shape(0) > 8) return vmap(body)(x);
        return scan([&](const Array& carry, const Array& row) { return std::pair{body(carry) + row, carry}; },
                    x[0], x, {.reverse = below(2) == 0})
            .second;
    }
  }

  Array product(const Array& x) {
    const std::int64_t terms = x.shape(-1);
    const Array other = any_value();
    const Array rows = reshape(other.size() % terms == 0 ? other : x, {-1, terms});
    const Array matrix = transpose(slice_in_dim(rows, 0, std::min<std::int64_t>(rows.shape(0), 19)));
    return matmul(x, tanh(matrix)) / terms;
  }

  std::mt19937 random_;
  Arrays values_;
};

class Program : public ::testing::TestWithParam<unsigned> {
 protected:
  /// Without products, the compiled program must give the same bits.
  static bool has_products() { return GetParam() % 3 == 0; }
  static Accuracy accuracy() { return has_products() ? Accuracy::contracted : Accuracy::exact; }

  static Subject subject(DType dtype) {
    // The largest spans several tiles of a fused loop.
    const std::array<Shape, 4> shapes{{{3, 5}, {2, 3, 17}, {4, 4}, {37, 67}}};
    const Shape& shape = shapes[GetParam() % shapes.size()];
    return make_subject(
        [seed = GetParam(), products = has_products()](const Arrays& inputs) {
          return RandomProgram(seed, inputs).run(products);
        },
        {drawn({}, -1, 1), drawn({shape.back()}, -2, 2), drawn(shape, -2, 2), drawn(shape, -2, 2)}, dtype);
  }
};

TEST_P(Program, CompiledMatchesUnfused) {
  EXPECT_TRUE(compiled_matches_unfused(subject(DType::f32), accuracy()));
  EXPECT_TRUE(compiled_handles_views(subject(DType::f32), accuracy()));
  EXPECT_TRUE(compiled_handles_donation(subject(DType::f32), accuracy()));
  EXPECT_TRUE(compiled_matches_unfused(subject(DType::bf16), accuracy()));
}

TEST_P(Program, CompiledGradientMatchesUnfused) {
  EXPECT_TRUE(compiled_matches_unfused(gradient_of(subject(DType::f32)), accuracy()));
  EXPECT_TRUE(compiled_handles_donation(gradient_of(subject(DType::f32)), accuracy()));
}

TEST_P(Program, GradientMatchesDifferences) {
  EXPECT_TRUE(gradient_matches_differences(subject(DType::f64)));
}

TEST_P(Program, VmapMatchesLoop) { EXPECT_TRUE(vmap_matches_loop(subject(DType::f64), Accuracy::summed)); }

INSTANTIATE_TEST_SUITE_P(Random, Program, ::testing::Range(0U, 200U));

}  // namespace
}  // namespace shoal::test
