// What spans processes is compared with the same work in one process, bit for bit.

#include <atomic>
#include <thread>

#include <unistd.h>

#include "shoal/shoal.h"
#include "support/checks.h"
#include "support/files.h"

namespace shoal::test {
namespace {

constexpr std::int64_t kWorkers = 3;
constexpr std::int64_t kLocal = 2;
constexpr std::int64_t kAll = kWorkers * kLocal;

class Job : public ::testing::Test {
 protected:
  static void SetUpTestSuite() {
    distributed::initialize();
    ASSERT_EQ(process_count(), kWorkers);
  }

  /// Of very different sizes, so that another order of additions gives other bits.
  static Array uneven(const Shape& shape) {
    return random::normal(random::key(1), shape) * exp(4 * random::normal(random::key(2), shape));
  }

  static Array own_rows(const Array& all) {
    return slice_in_dim(all, process_index() * kLocal, (process_index() + 1) * kLocal);
  }

  static ::testing::AssertionResult matches_vmap(const std::function<Array(const Array&)>& function,
                                                 const Array& all) {
    return same_bits(pmap(function, {.axis_name = "i"})(own_rows(all)),
                     own_rows(vmap(function, {.axis_name = "i"})(all)));
  }
};

TEST_F(Job, CountsTheDevicesOfAllProcesses) { EXPECT_EQ(device_count(), kWorkers * local_device_count()); }

TEST_F(Job, ReducesInThePairwiseOrder) {
  // The longest is cut into slices and buckets.
  for (const std::int64_t length : {1, 1000, 1'200'003}) {
    const Array x = uneven({kAll, length});
    EXPECT_TRUE(matches_vmap([](const Array& row) { return psum(row, "i"); }, x)) << length;
  }
  const Array x = uneven({kAll, 7});
  EXPECT_TRUE(matches_vmap([](const Array& row) { return pmean(row, "i"); }, x));
  EXPECT_TRUE(matches_vmap([](const Array& row) { return pmax(row, "i") - pmin(row, "i"); }, x));
  EXPECT_TRUE(matches_vmap([](const Array& row) { return psum(astype(row, DType::i32), "i"); }, x));
  EXPECT_TRUE(matches_vmap(grad([](const Array& row) { return sum(square(psum(row, "i"))); }), x));
}

TEST_F(Job, MovesRowsBetweenAllInstances) {
  const Array x = uneven({kAll, kAll, 5});
  EXPECT_TRUE(matches_vmap([](const Array& row) { return all_gather(row, "i"); }, x));
  EXPECT_TRUE(matches_vmap([](const Array& row) { return psum_scatter(row, "i"); }, x));
  EXPECT_TRUE(matches_vmap([](const Array& row) { return all_to_all(row, "i"); }, x));
  EXPECT_TRUE(matches_vmap([](const Array& row) { return row * axis_index("i") + axis_size("i"); }, x));
  EXPECT_TRUE(matches_vmap(
      [](const Array& row) { return ppermute(row, "i", {{0, 5}, {5, 2}, {2, 3}, {1, 4}, {4, 1}}); }, x));
}

TEST_F(Job, CollectivesTakeStridedAndEmptyArrays) {
  EXPECT_TRUE(
      matches_vmap([](const Array& row) { return psum(slice_in_dim(transpose(row), 1, 9, 0, 3), "i"); },
                   uneven({kAll, 4, 9})));
  EXPECT_TRUE(matches_vmap([](const Array& row) { return psum(row, "i") + sum(all_gather(row, "i"), 0); },
                           zeros({kAll, 0})));
  EXPECT_EQ(distributed::all_sum(zeros({0, 3})).shape(), (Shape{0, 3}));
}

TEST_F(Job, AnInnerPmapStaysInItsProcess) {
  const auto inner = [](const Array& x) { return psum(x, "i") * psum(x, "j") + axis_index("j"); };
  const Array x = uneven({kAll, 3, 4});
  EXPECT_TRUE(same_bits(pmap(pmap(inner, {.axis_name = "j"}), {.axis_name = "i"})(own_rows(x)),
                        own_rows(vmap(vmap(inner, {.axis_name = "j"}), {.axis_name = "i"})(x))));
}

TEST_F(Job, APmapWithDevicesOfItsOwnStaysInItsProcess) {
  const auto count = [](const Array& x) { return psum(x, "i"); };
  EXPECT_EQ(pmap(count, {.axis_name = "i", .devices = devices()})(ones({kLocal}))[0].item<int>(), kLocal);
  EXPECT_TRUE(
      throws([&] { jit(pmap(count, {.axis_name = "i"}))(ones({kLocal})); }, {"spans 3 processes", "inside"}));
}

TEST_F(Job, ExchangesTreesOutsideTransforms) {
  const Array x = uneven({kWorkers, 50});
  const auto own = std::pair{x[process_index()], Array(process_index() + 1)};
  const auto [total, count] = distributed::all_sum(own);
  EXPECT_TRUE(same_bits(total, x[0] + x[1] + x[2]));
  EXPECT_EQ(count.item<int>(), 6);
  EXPECT_TRUE(same_bits(distributed::all_gather(own).first, x));
  EXPECT_TRUE(same_bits(distributed::broadcast(own).first, x[0]));
}

TEST_F(Job, ShardSumHasTheBitsOfOneProcess) {
  const auto function = [](const Array& weights, const Array& rows) {
    const Array product = matmul(transpose(rows), tanh(matmul(rows, weights)));
    return Arrays{sum(rows),
                  product,
                  astype(product, DType::bf16),
                  astype(tanh(product), DType::f16),
                  sum(astype(rows > 0, DType::i64)),
                  any(rows > 5000)};
  };
  const Array weights = uneven({96, 300});
  for (const auto& [rows, shards] : {std::pair{40, 1}, {40, 2}, {40, 3}, {41, 7}, {2, 5}, {64, 32}}) {
    const Array batch = uneven({rows, 96});
    const Arrays alone = shard_sum(function, {.shards = shards, .this_process_only = true})(weights, batch);
    for (const std::int64_t bucket : {1000, 1 << 20}) {
      const Arrays together = shard_sum(function, {.shards = shards, .bucket_bytes = bucket})(weights, batch);
      for (std::size_t leaf = 0; leaf < alone.size(); ++leaf)
        EXPECT_TRUE(same_bits(together[leaf], alone[leaf])) << shards << " shards, leaf " << leaf;
    }
  }
}

TEST_F(Job, ShardSumSendsWhatARingWould) {
  constexpr std::int64_t kElements = 1 << 20;
  const auto spread =
      shard_sum([](const Array& x, const Array& rows) { return x * sum(rows); }, {.shards = kAll});
  const std::int64_t before = traffic_counters().bytes_sent;
  spread(ones({kElements}), ones({kAll}));
  const double ring = 2.0 * (kWorkers - 1) / kWorkers * kElements * sizeof(float);
  EXPECT_NEAR(static_cast<double>(traffic_counters().bytes_sent - before), ring, ring / 50);
}

TEST_F(Job, EvaluationCountsEachExampleOnce) {
  std::atomic<int> read = 0;
  const data::Source<Array> source{10, [&](data::Indices indices) {
                                     read += static_cast<int>(indices.size());
                                     return array(std::vector<float>(indices.begin(), indices.end()));
                                   }};
  const auto loss = [](const Array& scale, const Array& x) {
    return nn::Loss{sum(scale * x), sum(ones_like(x))};
  };
  const Evaluation result = evaluate(ones({}), loss, source, {.batch = 3, .all_processes = true});
  EXPECT_EQ(result.count, 10);
  EXPECT_EQ(result.loss, 4.5);
  // Each has also looked at one example, to see how batches are built.
  EXPECT_EQ(distributed::all_sum(Array(read - 1)).item<int>(), 10);
}

TEST_F(Job, AStepThatOnlySomeFinishedIsNotAppliedTwice) {
  const auto total =
      shard_sum([](const Array& state, const Array& rows) { return sum(state * 0 + rows); }, {.shards = 3});
  const auto job = distributed::broadcast(Array(::getpid())).item<int>();
  const auto sign = std::filesystem::temp_directory_path() / ("shoal-test-" + std::to_string(job));
  std::vector<std::int64_t> called;
  const Array count = distributed::run_steps(zeros({}), 6, [&](const Array& state, std::int64_t step) {
    called.push_back(step);
    Array next = state + total(state, ones({3}));
    if (step != 2) return next;
    // Process 0 loses this step, once process 1 is sure to have it.
    if (process_index() == 1) write_file(sign, "");
    if (process_index() != 0) return next;
    while (!std::filesystem::remove(sign)) std::this_thread::yield();
    throw WorkerLost("a test's fault.");
  });
  EXPECT_EQ(count.item<int>(), 18);
  EXPECT_EQ(called, (std::vector<std::int64_t>{0, 1, 2, 3, 4, 5}));
}

}  // namespace
}  // namespace shoal::test
