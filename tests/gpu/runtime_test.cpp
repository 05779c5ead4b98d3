// Memory, programs and collectives on GPUs. It needs four devices, of one card or of several.

#include <thread>

#include "compile/compile.h"
#include "gpu/helpers.h"
#include "ops/table.h"
#include "ops/trace.h"
#include "shoal/custom_op.h"
#include "shoal/session.h"
#include "transform/invocation.h"

namespace shoal::test {
namespace {

TEST(Devices, TheGpuIsTheDefaultAndOpsFollowTheirOperands) {
  const Array x = drawn_array({1100, 1000});
  const Array there = device_put(x, gpu());
  EXPECT_EQ(devices().front(), gpu());
  EXPECT_EQ(jit([](const Array& y) { return y + 1; })(x[0]).devices(), std::vector{gpu()});
  EXPECT_EQ((x[0] + x[1]).devices(), std::vector{cpu()});
  EXPECT_EQ((x[0] + there[1]).devices(), std::vector{gpu()});
  EXPECT_TRUE(same_bits(x[0] + there[1], x[0] + x[1]));
  EXPECT_TRUE(same_bits(device_put(device_put(there, devices()[1]), cpu()), x));
  EXPECT_TRUE(throws([&] { replicate(x, {gpu(), cpu()}); }, {"gpu:0 and cpu:0", "only GPUs"}));
}

TEST(Devices, WorkThatNamesNoDeviceGoesToTheChosenOnes) {
  const auto negated = [](const Array& x) { return -x; };
  for (const Device& chosen : {cpu(), devices()[2]}) {
    set_default_devices({chosen});
    EXPECT_EQ(arange(3).devices(), std::vector{chosen});
    EXPECT_EQ(jit(negated)(drawn_array({3})).devices(), std::vector{chosen});
  }
  set_default_devices({});
  EXPECT_EQ(devices(), gpus(4));
}

TEST(Devices, RunningOutOfMemoryNamesTheDeviceTheRequestAndTheLimit) {
  const Device device = devices()[3];
  device.limit_memory(1 << 20);
  EXPECT_TRUE(throws<OutOfMemory>([&] { device_put(drawn_array({1 << 19}), device); },
                                  {"gpu:3", "2.0 MiB", "limit is 1.0 MiB", "remat"}));
  device.limit_memory(0);
  const auto vast = jit([](const Array& x) { return broadcast_to(x, {1 << 20, 1 << 20}) + 1; });
  EXPECT_TRUE(throws<OutOfMemory>([&] { vast(1.0F); }, {"gpu:0", "4.0 TiB", "the card has"}));
}

TEST(Programs, ASteadyStepIsPlayedFromAGraphOnNewValues) {
  const auto step = [](const Array& state, const Array& x) {
    return sort(state * 2 + sum(x) + cumsum(x, 0));
  };
  const auto compiled = jit(step, {.donate_argnums = {0}});
  const auto graph_launches = simulator_hook<long()>("simulated_graph_launches");
  const long before = graph_launches != nullptr ? graph_launches() : 0;
  Array state = drawn_array({50}, 0, DType::i32);
  Array expected = state + 0;
  std::int64_t allocations = 0;
  for (unsigned turn = 0; turn < 12; ++turn) {
    const Array x = drawn_array({50}, turn, DType::i32);
    if (turn == 6) allocations = memory_counters().system_allocations;
    state = compiled(state, x);
    expected = step(expected, x);
    EXPECT_TRUE(same_bits(state, expected));
  }
  EXPECT_EQ(memory_counters().system_allocations, allocations);
  if (graph_launches != nullptr) {
    EXPECT_GE(graph_launches() - before, 8);
  }
}

TEST(Programs, TellAnObserverOfTheirLastOutputsWhileTheFirstAreStillToCome) {
  const auto chain = [](const Arrays& x) {
    const Array early = cumsum(x[0], 1);
    return Arrays{cumsum(early, 1), early};
  };
  const Array x = ones({1 << 19, 2});
  detail::DeviceImpl& gpu = detail::default_device();
  const detail::Program program =
      detail::compile(*detail::trace(detail::types_of({x}), chain).graph, gpu.backend());
  const detail::Invocation invocation(program, detail::all_resident({x}), gpu);
  std::vector<std::size_t> told;
  const auto observe = [&](std::size_t done) {
    told.push_back(done);
    // Another thread has another stream, as the one that sends has.
    std::jthread([&] { EXPECT_EQ(invocation.results()[1].to_vector<float>().back(), 2); }).join();
  };
  invocation.run({detail::Team(), {}}, observe);
  EXPECT_THAT(told, ::testing::ElementsAre(1, 2));
}

TEST(Programs, RunWhereAGraphOrAProductIsDeclined) {
  const auto decline = simulator_hook<void(bool)>("simulated_decline");
  if (decline == nullptr) GTEST_SKIP() << "only the simulator can be made to decline";
  const Function layers = [](In x) { return Arrays{sum(tanh(matmul(tanh(x[0]), x[1]) + x[1][0]), 0)}; };
  const auto compiled = jit(layers);
  decline(true);
  for (unsigned seed = 0; seed < 4; ++seed) {
    const Arrays inputs{drawn_array({5, 7}, seed), drawn_array({7, 3}, seed + 10)};
    EXPECT_TRUE(all_match(compiled(inputs), layers(inputs), Accuracy::summed));
  }
  decline(false);
}

TEST(Programs, ControlFlowAndUsersOpsRunBetweenKernels) {
  static const CustomOp kReversed({.name = "reversed_on_the_host",
                                   .infer = [](const std::vector<ArraySpec>& inputs) { return inputs; },
                                   .kernel =
                                       [](const HostInputs& in, const HostOutputs& out) {
                                         std::ranges::reverse_copy(in[0].values<float>(),
                                                                   out[0].values<float>().begin());
                                       }});
  const Function function = [](In x) {
    const auto [last, all] =
        scan([](const Array& carry, const Array& row) { return std::pair{carry * 0.5F + row, carry}; }, x[1],
             x[0]);
    const Array grown = while_loop([](const Array& y) { return max(abs(y)) < 100; },
                                   [](const Array& y) { return y * 3; }, last);
    const Array chosen =
        cond(x[1][0] > 0, [](const Array& y) { return y + 1; }, [](const Array& y) { return -y; }, grown);
    return Arrays{kReversed({chosen}).front(), all};
  };
  const auto compiled = jit(function);
  for (unsigned seed = 0; seed < 6; ++seed) {
    const Arrays inputs{drawn_array({7, 5}, seed), drawn_array({5}, seed + 10)};
    EXPECT_TRUE(all_match(compiled(inputs), function(inputs), Accuracy::exact));
  }
}

TEST(Programs, ABadLabelIsNamedAndTheCardGoesOn) {
  const auto loss = jit(
      [](const Array& logits, const Array& labels) { return softmax_cross_entropy(tanh(logits), labels); });
  const Array logits = drawn_array({2, 3});
  const auto graph_launches = simulator_hook<long()>("simulated_graph_launches");
  const long before = graph_launches != nullptr ? graph_launches() : 0;
  // The later turns are played from a graph.
  for (int turn = 0; turn < 4; ++turn) {
    EXPECT_TRUE(throws([&] { loss(logits, array({0, 3 + turn})); },
                       {"label " + std::to_string(3 + turn) + " at position 1"}));
    EXPECT_TRUE(all_close(loss(logits, array({0, 2})), softmax_cross_entropy(tanh(logits), array({0, 2}))));
  }
  if (graph_launches != nullptr) {
    EXPECT_GE(graph_launches() - before, 4);
  }
  std::vector<std::int64_t> labels(3000);
  labels[1500] = std::int64_t{1} << 32;
  labels[2100] = -1;
  EXPECT_TRUE(
      throws([&] { loss(drawn_array({3000, 3}), array(labels)); }, {"label 4294967296 at position 1500"}));
}

TEST(Programs, PinsMixTheCpuAndTheGpu) {
  const auto pinned = [](const Array& x) {
    const Array doubled = [&] {
      const DeviceScope scope("/cpu:0");
      return x * 2;
    }();
    const DeviceScope scope("/gpu:1");
    return doubled + 1;
  };
  const Array x = drawn_array({9});
  const Array y = jit(pinned)(device_put(x, gpu()));
  EXPECT_EQ(y.devices(), std::vector{devices()[1]});
  EXPECT_TRUE(same_bits(y, x * 2 + 1));
}

TEST(Programs, AWaitForAStuckCardEndsAndLaterWorkComesAfterIt) {
  const auto stall = simulator_hook<void(bool)>("simulated_stall");
  if (stall == nullptr) GTEST_SKIP() << "only the simulator can be made to hang";
  const auto negated = jit([](const Array& x) { return -x; }, {.wait = {Seconds(0.05)}});
  const Array x = device_put(drawn_array({777}), gpu());
  negated(x);
  stall(true);
  EXPECT_TRUE(throws<DeadlineExceeded>([&] { negated(x); }, {"for the GPU"}));
  stall(false);
  // This takes over the memory that the abandoned kernel is yet to write.
  Array later;
  std::thread([&] { later = device_put(drawn_array({777}, 1), gpu()); }).join();
  EXPECT_TRUE(same_bits(later, drawn_array({777}, 1)));
}

Arrays every_collective(const Array& x) {
  const Array flags = x > 2;
  return {psum(x, "i"),         pmax(x, "i"),           pmin(astype(x, DType::i32), "i"),
          psum(x[0][0], "i"),   pmax(flags, "i"),       all_gather(x, "i"),
          psum_scatter(x, "i"), all_to_all(x, "i", {}), ppermute(x, "i", {{0, 1}, {2, 0}}),
          axis_index("i")};
}

TEST(Collectives, GiveTheBitsOfTheCpu) {
  for (const int count : {3, 4}) {
    const auto mapped = pmap(every_collective, {.axis_name = "i", .devices = gpus(count)});
    for (unsigned seed = 0; seed < 3; ++seed) {
      const Array x = drawn_array({count, count, 101}, seed);
      const Function on_one = [](In all) { return vmap(every_collective, {.axis_name = "i"})(all[0]); };
      EXPECT_TRUE(all_match(mapped(x), run_on(cpu(), on_one, {x}), Accuracy::exact)) << "on " << count;
    }
  }
}

TEST(Collectives, RunInNestedMapsAndUnderJit) {
  const auto inner = [](const Array& x) { return psum(x, "rows") - pmax(x, "columns"); };
  const auto nested = pmap(pmap(inner, {.axis_name = "columns"}), {.axis_name = "rows"});
  const Array x = drawn_array({2, 2, 5});
  const Array expected = sum(x, 0, true) - max(x, 1, true);
  EXPECT_TRUE(same_bits(nested(x), expected));
  for (const Device& outer : {gpu(), cpu()})
    EXPECT_TRUE(
        same_bits(run_on(outer, [&](In y) { return Arrays{nested(y[0] * 2) / 2}; }, {x})[0], expected));
}

TEST(Collectives, AFailedExchangeIsAbortedAndNcclIsRebuilt) {
  const auto stall = simulator_hook<void(bool)>("simulated_stall");
  if (stall == nullptr) GTEST_SKIP() << "only the simulator can be made to hang";
  const auto communicators = simulator_hook<long()>("simulated_communicators");
  const auto total =
      pmap([](const Array& x) { return psum(x, "i"); }, {.axis_name = "i", .wait = {Seconds(2)}});
  const Array x = drawn_array({2, 1, 300});
  const Array expected = stack({x[0] + x[1], x[0] + x[1]});
  const Array there = shard(squeeze(x, 1), gpus(2));
  EXPECT_TRUE(
      same_bits(pmap([](const Array& y) { return psum(y, "i"); }, {.axis_name = "i"})(there), expected));
  const long before = communicators();
  EXPECT_TRUE(same_bits(total(there), expected));
  EXPECT_EQ(communicators(), before);
  stall(true);
  EXPECT_TRUE(throws<DeadlineExceeded>([&] { total(there); }, {"for the GPU"}));
  stall(false);
  EXPECT_TRUE(same_bits(total(there), expected));
  // Devices of one card have no use for NCCL.
  EXPECT_EQ(communicators(), before == 0 ? 0 : before + 2);
}

}  // namespace
}  // namespace shoal::test
