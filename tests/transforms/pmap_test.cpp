// What only pmap does: placement, and failures among instances.

#include <atomic>
#include <future>
#include <latch>
#include <mutex>
#include <set>
#include <stdexcept>
#include <thread>

#include "transforms/helpers.h"

namespace shoal::test {
namespace {

TEST(Placement, MovesTreesWithoutChangingThem) {
  const Array x = counting({6, 2});
  const Array moved = device_put(x, devices()[2]);
  EXPECT_THAT(moved.devices(), ElementsAre(devices()[2]));
  EXPECT_TRUE(same_bits(moved, x));

  const Array parts = shard(x, first_devices(3));
  EXPECT_EQ(parts.devices(), first_devices(3));
  EXPECT_TRUE(same_bits(parts, counting({3, 2, 2})));
  EXPECT_TRUE(same_bits(parts[2], counting({3, 2, 2})[2]));
  EXPECT_EQ(device_get(parts).devices().size(), 1);
  EXPECT_TRUE(same_bits(device_get(parts), parts));

  const Array copies = replicate(x);
  EXPECT_EQ(copies.devices(), devices());
  EXPECT_TRUE(same_bits(copies, broadcast_to(x, {8, 6, 2})));
  EXPECT_TRUE(throws([&] { shard(x); }, {"shard", "6", "8"}));
}

TEST(Pmap, RunsEachInstanceOnItsOwnThreadAtOnce) {
  std::latch all_running(8);
  std::mutex mutex;
  std::set<std::thread::id> threads;
  pmap(probe([&](auto) {
    all_running.arrive_and_wait();
    const std::lock_guard lock(mutex);
    threads.insert(std::this_thread::get_id());
  }))(counting({8}));
  EXPECT_EQ(threads.size(), 8);
}

TEST(Pmap, ResultsStayOnTheirDevices) {
  const auto step = pmap(Binary([](const Array& w, const Array& x) { return w + pmean(x, "i"); }), {"i"});
  const Array x = shard(ones({8, 1000}));
  Array w = step(step(replicate(zeros({1, 1000})), x), x);
  const MemoryCounters before = memory_counters();
  for (int i = 0; i < 10; ++i) w = step(w, x);
  const MemoryCounters after = memory_counters();
  EXPECT_EQ(after.bytes_to_host, before.bytes_to_host);
  EXPECT_EQ(after.bytes_to_devices, before.bytes_to_devices);
  EXPECT_EQ(after.system_allocations, before.system_allocations);
  EXPECT_EQ(w.devices(), devices());
  EXPECT_TRUE(same_bits(w, full({8, 1, 1000}, 12)));
  EXPECT_EQ(step.compile_count(), 1);
}

TEST(Pmap, UsesTheChosenDevices) {
  const std::vector<Device> chosen{devices()[5], devices()[2], devices()[7]};
  const Array result =
      pmap(kTotal, {.axis_name = "i", .devices = chosen})(shard(floats({1, 2}), first_devices(2)));
  EXPECT_THAT(result.devices(), ElementsAre(chosen[0], chosen[1]));
  EXPECT_THAT(values_of(result), ElementsAre(3, 3));
  EXPECT_TRUE(throws([&] { pmap(kTotal, {.axis_name = "i", .devices = {chosen[0], chosen[0]}})(ones({2})); },
                     {"pmap", "cpu:5", "twice"}));
}

TEST(Pmap, CompilesOncePerSignatureAndSaysWhy) {
  const auto total = pmap(kTotal, {"i"});
  for (int epoch = 0; epoch < 2; ++epoch) {
    for (const Shape& shape : {Shape{4, 8}, Shape{4, 8}, Shape{4, 3}, Shape{2, 3}}) {
      EXPECT_TRUE(same_bits(total(ones(shape)), full(shape, shape[0])));
    }
  }
  ASSERT_EQ(total.compile_count(), 3);
  EXPECT_THAT(total.compile_reasons()[1], ::testing::AllOf(HasSubstr("8]"), HasSubstr("3]")));
}

TEST(Pmap, AddsPairwiseByIndex) {
  const Array x = noise({7, 300});
  const Array expected = ((x[0] + x[1]) + (x[2] + x[3])) + ((x[4] + x[5]) + x[6]);
  EXPECT_TRUE(same_bits(pmap(kTotal, {"i"})(x), broadcast_to(expected, x.shape())));
}

TEST(Pmap, DonatedShardsAreTakenOver) {
  const auto step =
      pmap(Unary([](const Array& x) { return x + psum(x, "i"); }), {.axis_name = "i", .donate_argnums = {0}});
  const Array original = ones({100});
  const Array copies = replicate(original, first_devices(4));
  EXPECT_TRUE(same_bits(step(step(copies)), full({4, 100}, 25)));
  EXPECT_TRUE(throws([&] { step(copies); }, {"donated"}));
  EXPECT_TRUE(same_bits(original, ones({100})));
}

TEST(Pmap, InsideAPmapTakesADeviceForEachPair) {
  const Unary function = [](const Array& x) {
    return stack({psum(x, "i"), psum(x, "j"), psum(x, {"i", "j"}), ppermute(x, "i", {{0, 1}, {1, 0}})});
  };
  const Array x = counting({2, 4, 3});
  const Array result = pmap(Unary(pmap(function, {"j"})), {"i"})(x);
  EXPECT_TRUE(same_bits(result, vmap(Unary(vmap(function, {"j"})), {"i"})(x)));

  std::latch all_running(8);
  pmap(Unary(pmap(probe([&](auto) { all_running.arrive_and_wait(); }))))(x);
  EXPECT_TRUE(
      throws([&] { pmap(Unary(pmap(Unary(square))))(ones({3, 3})); }, {"pmap", "9 devices", "are 8"}));
}

TEST(Pmap, RefusesMoreRowsThanDevices) {
  EXPECT_TRUE(
      throws([] { pmap(Unary(square))(ones({16, 5})); }, {"pmap", "16", "8 devices", "[8, 2, 5]", "vmap"}));
  EXPECT_TRUE(throws([] { pmap(Unary(square))(ones({0, 5})); }, {"pmap", "empty"}));
}

TEST(Pmap, WhenOneInstanceThrowsTheCallerGetsItAndTheOthersAreReleased) {
  struct Negative : std::exception {};
  const Unary checked = probe([](auto values) {
    if (values[0] < 0) throw Negative();
  });
  const auto total = pmap(Unary([&](const Array& x) { return psum(checked(psum(x, "i") * x), "i"); }), {"i"});
  for (int culprit = 0; culprit < 8; ++culprit) {
    EXPECT_THROW(total(1 - 2 * one_hot(culprit, 8)), Negative);
    EXPECT_TRUE(same_bits(total(ones({8})), full({8}, 64)));
  }
}

TEST(Pmap, NamesRanksThatMakeDifferentCollectives) {
  const Unary largest = [](const Array& x) { return pmax(x, "i"); };
  const Unary differ = [&](const Array& x) { return cond(axis_index("i") == 2, largest, kTotal, x); };
  EXPECT_TRUE(throws<Error>([&] { pmap(differ, {"i"})(ones({3, 100})); }, {"rank 0", "rank 2", "f32[100]"}));

  const Unary skip = [&](const Array& x) { return cond(axis_index("i") == 1, Unary(square), kTotal, x); };
  EXPECT_TRUE(throws<Error>([&] { pmap(skip, {"i"})(ones({3})); }, {"rank 1 finished"}));
}

/// A sum of two instances, of which the second first calls `delay`.
Unary total_after(const std::function<void()>& delay) {
  return [delayed = probe([=](auto values) {
            if (values[0] == 1) delay();
          })](const Array& x) { return psum(delayed(x), "i"); };
}

TEST(Pmap, AWaitTimesOutAndNamesTheLateRank) {
  // Nothing outside the call shows that the first instance has given up, so the second is late by ever more.
  // It is late enough for the wait for its end to time out as well.
  std::chrono::milliseconds delay(150);
  const auto total = pmap(total_after([&] { std::this_thread::sleep_for(delay); }),
                          {.axis_name = "i", .wait = {.timeout = std::chrono::milliseconds(1)}});
  const auto times_out = [&] {
    return throws<DeadlineExceeded>([&] { total(counting({2})); }, {"rank 1", "f32[]"});
  };
  while (!times_out() && delay < std::chrono::seconds(10)) delay *= 4;
  EXPECT_LT(delay, std::chrono::seconds(10));
}

TEST(Pmap, CancellingReleasesInstancesThatWait) {
  const CancellationToken token;
  const auto total =
      pmap(total_after([&] { token.cancel(); }), {.axis_name = "i", .wait = {.cancellation = token}});
  EXPECT_THROW(total(counting({2})), Cancelled);
  EXPECT_THAT(values_of(pmap(kTotal, {"i"})(counting({2}))), ElementsAre(1, 1));
}

TEST(Pmap, CallsFromManyThreadsShareTheDevices) {
  // Opposite device orders would deadlock if each call took its devices one by one.
  const std::vector<Device> reversed(devices().rbegin(), devices().rend());
  const std::vector<Unary> totals{pmap(kTotal, {"i"}), pmap(kTotal, {.axis_name = "i", .devices = reversed}),
                                  jit(Unary(vmap(kTotal, {"i"})))};
  std::vector<std::future<void>> threads;
  for (int thread = 0; thread < 6; ++thread) {
    threads.push_back(std::async(std::launch::async, [&, thread] {
      for (int call = 0; call < 20; ++call) {
        EXPECT_TRUE(same_bits(totals[thread % 3](full({8, 9000}, thread + call)),
                              full({8, 9000}, 8 * (thread + call))));
      }
    }));
  }
  for (auto& thread : threads) thread.get();
}

}  // namespace
}  // namespace shoal::test
