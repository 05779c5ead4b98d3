#include <array>
#include <future>
#include <stdexcept>
#include <thread>

#include <unistd.h>

#include "transforms/helpers.h"

namespace shoal::test {
namespace {

const Binary kColumnSums = [](const Array& scale, const Array& rows) { return scale * sum(rows, 0); };

/// ((0+1)+(2+3))+...
Array add_pairwise(Arrays terms) {
  while (terms.size() > 1) {
    Arrays sums;
    for (std::size_t i = 0; i < terms.size(); i += 2)
      sums.push_back(i + 1 < terms.size() ? terms[i] + terms[i + 1] : terms[i]);
    terms = sums;
  }
  return terms[0];
}

TEST(ShardSum, AddsShardsPairwiseOnAnyNumberOfDevices) {
  const Binary gradient =
      grad(Binary([](const Array& w, const Array& x) { return sum(gelu(matmul(x, w))); }));
  const Array w = noise({40, 70});
  const Array batch = noise({45, 40}, 1);
  for (const int shards : {1, 2, 6, 7, 13}) {
    Shape lengths(shards, 45 / shards);
    for (int i = 0; i < 45 % shards; ++i) ++lengths[i];
    Arrays terms;
    for (const Array& part : split_sizes(batch, lengths)) terms.push_back(jit(gradient)(w, part));
    for (const int count : {1, 2, 3, 5, 8}) {
      EXPECT_TRUE(
          same_bits(shard_sum(gradient, {shards, first_devices(count)})(w, batch), add_pairwise(terms)))
          << shards << " shards on " << count << " devices";
    }
  }
}

TEST(ShardSum, LoadsInOneFloatingPointModeOnEveryDevice) {
  const auto load = [](RowRange /*rows*/) {
    const volatile float tiny = 1e-30F;
    return full({1}, tiny * 1e-10F > 0);
  };
  const auto on = [&](int count) {
    return shard_sum(kColumnSums, {2, first_devices(count)}).over_rows(ones({}), 2, load);
  };
  EXPECT_TRUE(same_bits(on(1), on(2)));
}

TEST(ShardSum, RefusesAPmapInItsLoaderAtOnce) {
  const auto load = [](RowRange /*rows*/) { return pmap(Unary(std::identity()))(ones({2})); };
  EXPECT_TRUE(throws([&] { shard_sum(kColumnSums, {2, first_devices(2)}).over_rows(ones({}), 2, load); },
                     {"busy", "jit or vmap"}));
}

TEST(ShardSum, NamesADeviceThatIsLate) {
  // The late device goes on once the caller has said on stderr that it gave up.
  std::array<int, 2> ends{};
  ASSERT_EQ(::pipe(ends.data()), 0);
  const int saved = ::dup(STDERR_FILENO);
  ::dup2(ends[1], STDERR_FILENO);
  const auto load = [&](RowRange rows) {
    char letter = 0;
    return full({1}, rows.begin == 0 ? 1 : ::read(ends[0], &letter, 1));
  };
  const auto total = shard_sum(kColumnSums, {2, first_devices(2), {std::chrono::milliseconds(1)}});
  const auto result =
      throws<DeadlineExceeded>([&] { total.over_rows(ones({}), 2, load); }, {"cpu:1 to finish its part"});
  ::dup2(saved, STDERR_FILENO);
  for (const int descriptor : {saved, ends[0], ends[1]}) ::close(descriptor);
  EXPECT_TRUE(result);
}

TEST(ShardSum, LeavesEmptyShardsOut) {
  const Binary largest = [](const Array&, const Array& rows) { return max(rows); };
  EXPECT_EQ(shard_sum(largest, {6})(Array(), floats({1, 2, 4})).item<float>(), 7);
  EXPECT_TRUE(same_bits(shard_sum(kColumnSums, {6})(ones({}), zeros({0, 2})), zeros({2})));
}

TEST(ShardSum, KeepsItsOrderInsideOtherTransforms) {
  const Binary total = shard_sum(kColumnSums, {7});
  const Array batch = noise({45, 40});
  EXPECT_TRUE(same_bits(jit(total)(ones({}), batch), total(ones({}), batch)));
  const Unary loss = [&](const Array& scale) { return sum(total(scale, batch)); };
  EXPECT_TRUE(all_close(grad(loss)(ones({})), sum(batch)));
}

TEST(ShardSum, TracesOncePerShardLength) {
  const auto total = shard_sum(kColumnSums, {4});
  for (int epoch = 0; epoch < 2; ++epoch) {
    for (const int rows : {8, 8, 7})
      EXPECT_THAT(values_of(total(ones({}), ones({rows, 2}))), ElementsAre(rows, rows));
  }
  EXPECT_EQ(total.compile_count(), 2);
}

TEST(ShardSum, TakesArgumentsThatChangeTheShapeOfItsResult) {
  const auto total = shard_sum(kColumnSums, {4});
  EXPECT_THAT(values_of(total(ones({}), ones({8, 2}))), ElementsAre(8, 8));
  EXPECT_THAT(values_of(total(ones({}), ones({8, 3}))), ElementsAre(8, 8, 8));
}

TEST(ShardSum, AddsAShardToTheEarlierOnesInTheirMemory) {
  const auto results = [](const Array& weights, const Array& rows) {
    const Array product = weights * sum(rows);
    // One comes twice, one is an argument, and one is a constant.
    return Arrays{product, product, weights, full({2}, 3.0)};
  };
  const Device device = devices().back();
  const Array weights = ones({1 << 18});
  const auto peak_with = [&](int shards) {
    device.limit_memory(0);
    const std::int64_t before = device.memory().in_use;
    const Arrays sums =
        shard_sum(results, {.shards = shards, .devices = {device}})(weights, arange(2, DType::f32) + 1);
    EXPECT_EQ(values_of(sums[1]).back(), 3);
    EXPECT_EQ(values_of(sums[2]).back(), shards);
    EXPECT_THAT(values_of(sums[3]), ElementsAre(3 * shards, 3 * shards));
    return device.memory().peak - before;
  };
  EXPECT_LT(peak_with(2), peak_with(1) + weights.nbytes());
}

TEST(ShardSum, SumsTreesOfMixedDtypes) {
  const auto statistics = [](const Arrays&, const Arrays& batch) {
    return NamedArrays{{"count", sum(batch[1])},
                       {"total", sum(where(batch[1], batch[0], 0))},
                       {"shards", ones({}, DType::bf16)}};
  };
  const auto total = shard_sum(statistics, {3});
  const NamedArrays sums = total(Arrays{}, Arrays{counting({10}), arange(10) % 2 == 1});
  EXPECT_TRUE(same_bits(sums.at("count"), full({}, 5, DType::i32)));
  EXPECT_TRUE(same_bits(sums.at("total"), full({}, 25)));
  EXPECT_TRUE(same_bits(sums.at("shards"), full({}, 3, DType::bf16)));
  EXPECT_TRUE(
      throws([&] { total(Arrays{}, Arrays{counting({10}), arange(9) > 0}); }, {"shard_sum", "10", "9"}));
}

TEST(ShardSum, LoadsEachRowOnceAndPassesOnALoadersError) {
  const auto total = shard_sum(kColumnSums, {5});
  std::int64_t bad_row = -1;
  const auto load = [&](RowRange rows) {
    if (rows.begin <= bad_row && bad_row < rows.end) throw std::out_of_range("bad row");
    return one_hot(arange(rows.end - rows.begin) + rows.begin, 12);
  };
  for (bad_row = 0; bad_row < 12; ++bad_row)
    EXPECT_THROW(total.over_rows(ones({}), 12, load), std::out_of_range);
  EXPECT_TRUE(same_bits(total.over_rows(ones({}), 12, load), ones({12})));
}

TEST(ShardSum, ALateShardsErrorIsNotHiddenByTheTimeOut) {
  constexpr std::chrono::milliseconds kTimeout(10);
  const auto total = shard_sum(kColumnSums, {.shards = 2, .wait = {.timeout = kTimeout}});
  const auto load = [&](RowRange rows) {
    if (rows.begin == 0) return ones({1, 3});
    std::this_thread::sleep_for(20 * kTimeout);
    throw std::out_of_range("bad row");
  };
  EXPECT_THROW(total.over_rows(ones({}), 2, load), std::out_of_range);
}

TEST(ShardSum, RefusesWhatCannotBeSummed) {
  EXPECT_TRUE(throws([] { shard_sum(kColumnSums, {0})(ones({}), ones({4})); }, {"shard_sum", "shards"}));
  EXPECT_TRUE(
      throws([] { shard_sum(Binary(std::plus()), {2})(ones({}), ones({5})); }, {"shard_sum", "[3]", "[2]"}));
}

TEST(ShardSum, CanBeCancelled) {
  const CancellationToken token;
  const Unary cancel = probe([&](auto) { token.cancel(); });
  const Binary function = [&](const Array&, const Array& rows) { return sum(cancel(rows)); };
  EXPECT_THROW(shard_sum(function, {.shards = 20, .wait = {.cancellation = token}})(Array(), ones({20})),
               Cancelled);
}

TEST(ShardSum, CanBeCalledFromManyThreads) {
  const auto total = shard_sum(kColumnSums, {6});
  std::vector<std::future<void>> threads;
  for (int thread = 0; thread < 4; ++thread) {
    threads.push_back(std::async(std::launch::async, [&, thread] {
      for (int call = 0; call < 20; ++call) {
        EXPECT_TRUE(
            same_bits(total(full({}, thread + call), ones({13, 300})), full({300}, 13 * (thread + call))));
      }
    }));
  }
  for (auto& thread : threads) thread.get();
}

}  // namespace
}  // namespace shoal::test
