// What vmap and pmap have in common, run under both.

#include "transforms/helpers.h"

namespace shoal::test {
namespace {

class Map : public ::testing::TestWithParam<std::string> {
 protected:
  template <class Function>
  static Function map(const Function& function, const VmapOptions& options = {"i"}) {
    if (GetParam() == "vmap") return vmap(function, options);
    return pmap(function, {options.axis_name, options.in_axes, options.out_axes, options.axis_size});
  }
};

Array sliding_dot(const Array& x, const Array& w) {
  Arrays outputs;
  for (std::int64_t i = 0; i + 3 <= x.shape(0); ++i) outputs.push_back(dot(slice_in_dim(x, i, i + 3), w));
  return stack(outputs);
}

TEST_P(Map, SlidesADotProductOverEveryRow) {
  const Array xs = counting({8, 5});
  const Array w = floats({2, 3, 4});
  const Binary convolve = map(Binary(sliding_dot));
  const Array result = convolve(xs, broadcast_to(w, {8, 3}));
  EXPECT_THAT(values_of(result[0]), ElementsAre(11, 20, 29));
  EXPECT_THAT(values_of(result[7]), ElementsAre(326, 335, 344));
  EXPECT_TRUE(same_bits(map(Binary(sliding_dot), {.in_axes = {0, kBroadcast}})(xs, w), result));

  const std::int64_t read_before = memory_counters().bytes_to_host;
  const Array again = convolve(xs, result);
  EXPECT_EQ(memory_counters().bytes_to_host, read_before);
  EXPECT_THAT(values_of(again[0]), ElementsAre(78, 138, 198));

  const Array shares = map(Unary([](const Array& y) { return y / psum(y, "i"); }))(result);
  EXPECT_TRUE(all_close(shares[0], floats({0.00816024, 0.01408451, 0.019437}), 1e-8));
}

TEST_P(Map, TakesAndPlacesAnyAxis) {
  const Array x = counting({2, 3, 4});
  const Unary scaled = [](const Array& v) { return v * (axis_index("i") + 1); };
  for (int in = -3; in < 3; ++in) {
    const Array rows = moveaxis(x, in, 0);
    const Array expected = rows * reshape(arange(rows.shape(0)) + 1, {-1, 1, 1});
    for (int out = -3; out < 3; ++out) {
      EXPECT_TRUE(same_bits(map(scaled, {"i", {in}, {out}})(x), moveaxis(expected, 0, out)));
    }
  }
}

TEST_P(Map, MapsTreesWithAnAxisForEachResult) {
  const std::function<Arrays(const Arrays&)> function = [](const Arrays& x) {
    return Arrays{x[0] * x[1], psum(x[1], "i"), ones({2}), x[0]};
  };
  const Arrays results =
      map(function, {"i", {0}, {1, kBroadcast, 0, 0}})({counting({3, 2}), floats({1, 2, 3})});
  EXPECT_TRUE(same_bits(results[0], Array(std::vector<float>{0, 4, 12, 1, 6, 15}, {2, 3})));
  EXPECT_TRUE(same_bits(results[1], full({}, 6)));
  EXPECT_TRUE(same_bits(results[2], ones({3, 2})));
  EXPECT_TRUE(same_bits(results[3], counting({3, 2})));
}

TEST_P(Map, TakesItsSizeFromTheOptionsWhenNothingIsMapped) {
  const Unary numbered = [](const Array& x) { return x * axis_size("i") + axis_index("i"); };
  EXPECT_THAT(values_of(map(numbered, {"i", {kBroadcast}, {0}, 3})(ones({}))), ElementsAre(3, 4, 5));
  EXPECT_TRUE(throws([&] { map(numbered, {"i", {kBroadcast}})(ones({})); }, {GetParam(), "axis_size"}));
}

TEST_P(Map, SumsGradientsOverInstancesForBroadcastResults) {
  const Unary total =
      map(Unary([](const Array& x) { return psum(square(x), "i"); }), {"i", {0}, {kBroadcast}});
  EXPECT_THAT(values_of(grad(total)(floats({1, 2, 3}))), ElementsAre(2, 4, 6));
}

TEST_P(Map, CollectivesTakeEveryDtypeAndLayout) {
  for (const DType dtype :
       {DType::u8, DType::u32, DType::i32, DType::i64, DType::bf16, DType::f16, DType::f32, DType::f64}) {
    for (const std::int64_t width : {0, 1, 131}) {
      SCOPED_TRACE(std::string(name_of(dtype)) + " of width " + std::to_string(width));
      const Array x = astype(counting({5, 2, width}) % 23, dtype);
      const Unary reduce = [](const Array& v) {
        const Array strided = transpose(v);
        return stack({astype(psum(strided, "i"), v.dtype()), pmax(strided, "i"), pmin(strided, "i"),
                      all_gather(strided, "i")[3]});
      };
      const Array expected = swapaxes(stack({astype(sum(x, 0), dtype), max(x, 0), min(x, 0), x[3]}), 1, 2);
      EXPECT_TRUE(same_bits(map(reduce)(x), broadcast_to(expected, {5, 4, width, 2})));
    }
  }
}

TEST_P(Map, CollectivesAcceptBroadcastValues) {
  const Array x = floats({1, 2});
  const auto of_all = [&](const Unary& function) {
    return values_of(map(function, {"i", {kBroadcast}, {0}, 2})(x));
  };
  EXPECT_THAT(of_all([](const Array& v) { return all_gather(v, "i", {.tiled = true}); }),
              ElementsAre(1, 2, 1, 2, 1, 2, 1, 2));
  EXPECT_THAT(of_all([](const Array& v) { return psum_scatter(v, "i"); }), ElementsAre(2, 4));
  EXPECT_THAT(of_all([](const Array& v) { return all_to_all(v, "i"); }), ElementsAre(1, 1, 2, 2));
  EXPECT_THAT(of_all([](const Array& v) { return ppermute(v, "i", {{0, 1}}); }), ElementsAre(0, 0, 1, 2));
  EXPECT_THAT(of_all([](const Array& v) { return pmax(v, "i"); }), ElementsAre(1, 2, 1, 2));
}

TEST_P(Map, TiedExtremesShareTheGradient) {
  const Unary spread = [](const Array& x) { return pmax(x, "i") - pmin(x, "i"); };
  EXPECT_THAT(values_of(map(Unary(grad(spread)))(floats({3, 1, 3, 2}))), ElementsAre(2, -4, 2, 0));
}

TEST_P(Map, TheInnermostAxisOfANameCounts) {
  const Unary total = [](const Array& x) { return psum(x, "i"); };
  EXPECT_THAT(values_of(map(Unary(vmap(total, {"i"})))(counting({2, 2}))), ElementsAre(1, 1, 5, 5));
  EXPECT_THAT(values_of(map(Unary(pmap(total, {"i"})))(counting({2, 2}))), ElementsAre(1, 1, 5, 5));
}

TEST_P(Map, ACachedInnerFunctionFollowsTheAxisSize) {
  const Unary average = jit(Unary([](const Array& x) { return pmean(x, "i"); }));
  EXPECT_THAT(values_of(map(average)(floats({1, 3}))), ElementsAre(2, 2));
  EXPECT_THAT(values_of(map(average)(floats({1, 3, 5}))), ElementsAre(3, 3, 3));
  EXPECT_TRUE(throws([&] { average(ones({})); }, {"\"i\""}));
}

TEST_P(Map, RefusesBadAxes) {
  const Binary add = std::plus();
  const Array x = ones({3, 2});
  EXPECT_TRUE(throws([&] { map(add)(x, ones({4, 2})); }, {GetParam(), "3", "4"}));
  EXPECT_TRUE(throws([&] { map(add)(x, ones({})); }, {GetParam(), "argument 1"}));
  EXPECT_TRUE(throws([&] { map(add, {.in_axes = {2}})(x, x); }, {GetParam(), "axis 2"}));
  EXPECT_TRUE(throws([&] { map(add, {.in_axes = {0, 0, 0}})(x, x); }, {GetParam(), "in_axes"}));
  EXPECT_TRUE(throws([&] { map(add, {.out_axes = {2}})(x, x); }, {GetParam(), "axis 2"}));
  EXPECT_TRUE(throws([&] { map(add, {.out_axes = {0, 0}})(x, x); }, {GetParam(), "out_axes"}));
  EXPECT_TRUE(throws([&] { map(add, {.axis_size = 5})(x, x); }, {GetParam(), "3", "5"}));
}

TEST_P(Map, NamesTheBoundAxesWhenOneIsUnbound) {
  const Unary misspelt = [](const Array& x) { return psum(x, "dat"); };
  EXPECT_TRUE(throws([&] { map(misspelt, {"data"})(ones({2})); }, {"psum", "\"dat\"", "\"data\""}));
  EXPECT_TRUE(throws([&] { misspelt(ones({2})); }, {"psum", "\"dat\"", "axis_name"}));
}

INSTANTIATE_TEST_SUITE_P(Both, Map, ::testing::Values("vmap", "pmap"),
                         [](const auto& test) { return test.param; });

TEST(Vmap, MapsAnEmptyAxis) {
  const Unary function = [](const Array& x) { return softmax(matmul(x, ones({3, 2}))); };
  EXPECT_EQ(vmap(function)(zeros({0, 3})).shape(), Shape({0, 2}));
}

TEST(Vmap, RefusesToBroadcastAMappedResult) {
  EXPECT_TRUE(
      throws([] { vmap(Unary(square), {.out_axes = {kBroadcast}})(ones({2})); }, {"vmap", "kBroadcast"}));
}

}  // namespace
}  // namespace shoal::test
