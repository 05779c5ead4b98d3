// Limits on memory, and the plans that keep to them.

#include <atomic>

#include "mesh/cases.h"

namespace shoal::test {
namespace {

constexpr std::int64_t kMebibyte = 1 << 20;

class Memory : public ::testing::Test {
 protected:
  void TearDown() override { limit(0); }

  /// Beyond what the devices hold now.
  void limit(std::int64_t bytes) {
    held.clear();
    for (const Device& device : devices()) {
      held.push_back(device.memory().in_use);
      device.limit_memory(bytes == 0 ? 0 : held.back() + bytes);
    }
  }

  [[nodiscard]] std::int64_t peak() const {
    std::int64_t most = 0;
    for (std::size_t i = 0; i < held.size(); ++i) most = std::max(most, devices()[i].memory().peak - held[i]);
    return most;
  }

  std::int64_t peak_of_training(const Mesh& mesh, const TrainerOptions& options, std::int64_t bytes = 0) {
    limit(bytes);
    auto trainer = gpt.trainer(mesh, optim::adam(1e-3), options);
    trainer.step();
    trainer.step();
    return peak();
  }

  [[nodiscard]] Plan plan_for(Mesh mesh, TrainerOptions options, PlanOptions machines) const {
    mesh.splits = gpt.splits;
    options.mesh = mesh;
    machines.rates = {1e11, 1e10, machines.rates.network_bytes};
    return plan(gpt.model, gpt.loss, optim::adam(1e-3), gpt.source, options, machines);
  }

  const Case gpt =
      built_in({.kind = "gpt", .outputs = 50, .layers = 8, .heads = 4, .width = 96, .context = 16}, 16);
  std::vector<std::int64_t> held;
};

TEST_F(Memory, ALimitIsEnforced) {
  limit(kMebibyte);
  const Array fits = ones({1 << 17});
  EXPECT_TRUE(
      throws<OutOfMemory>([] { ones({1 << 18}); }, {"cpu:0", "1.0 MiB were asked for", "its limit is"}));
  EXPECT_LE(peak(), kMebibyte);
}

TEST_F(Memory, WhatOneDeviceRefusesTrainsOnFour) {
  const std::int64_t unsplit = peak_of_training({.data = 1}, {.batch = 8, .shards = 1});
  const std::int64_t cap = unsplit * 35 / 100;
  EXPECT_TRUE(throws([&] { peak_of_training({.data = 1}, {.batch = 8}, cap); },
                     {"needs", "What would fit", "on 4 devices"}));
  EXPECT_LT(peak(), kMebibyte / 8);
  for (const Mesh& mesh : {Mesh{1, 4, 1}, {1, 1, 4}, {1, 2, 2}, {4, 1, 1, "parameters"}}) {
    EXPECT_LE(peak_of_training(mesh, {.batch = 8}, cap), cap) << describe(mesh);
  }
}

TEST_F(Memory, ShardsComeFirstAndThenRemat) {
  const Case wide =
      built_in({.kind = "gpt", .outputs = 50, .layers = 6, .heads = 2, .width = 16, .context = 256}, 16);
  const auto choice = [&](std::int64_t bytes, int shards = 0) {
    limit(bytes);
    auto trainer = wide.trainer({.data = 1}, optim::adam(1e-3), {.batch = 8, .shards = shards});
    trainer.step();
    return std::pair{trainer.shards(), trainer.remat()};
  };
  EXPECT_EQ(choice(32 * kMebibyte), std::pair(1, false));
  EXPECT_EQ(choice(5 * kMebibyte), std::pair(4, false));
  EXPECT_EQ(choice(3 * kMebibyte / 2), std::pair(4, true));
  EXPECT_TRUE(throws([&] { choice(3 * kMebibyte / 2, 1); }, {"4 shards with remat"}));
}

TEST_F(Memory, ThePlanForeseesThePeak) {
  for (const auto& [mesh, shards, remat] : {std::tuple<Mesh, int, bool>{{.data = 1}, 1, false},
                                            {{.data = 2}, 8, true},
                                            {{1, 2, 1}, 1, false},
                                            {{1, 1, 4}, 8, false},
                                            {{1, 1, 2, "none", "gpipe"}, 4, true},
                                            {{2, 1, 1, "optimizer"}, 2, false},
                                            {{2, 2, 2, "parameters"}, 4, false},
                                            {{2, 2, 1}, 4, false}}) {
    const TrainerOptions options{.batch = 8, .shards = shards, .remat = remat};
    limit(0);
    const std::int64_t planned =
        plan_for(mesh, options, {mesh.data * mesh.tensor * mesh.pipe}).layouts.at(0).total_bytes();
    EXPECT_LT(peak(), kMebibyte / 8);
    const std::int64_t measured = peak_of_training(mesh, options);
    EXPECT_GE(planned, measured) << describe(mesh);
    EXPECT_LT(planned, measured * 21 / 20) << describe(mesh);
  }
}

TEST_F(Memory, ThePlanWeighsTheNetwork) {
  const auto best = [&](double network_bytes) {
    return plan_for({}, {.batch = 16, .min_shard_examples = 1}, {2, 2, 0, {.network_bytes = network_bytes}})
        .layouts.front();
  };
  const LayoutPlan fast = best(1e11);
  EXPECT_EQ(fast.mesh.sizes(), "data=2");
  EXPECT_NEAR(fast.bytes_per_step, fast.parameter_bytes, 100);
  EXPECT_GT(fast.all_reduce_saturation, fast.server_saturation);
  EXPECT_EQ(best(1e7).mesh.sizes(), "pipe=2");
}

TEST_F(Memory, AParameterThatFitsOnlyInPartsIsNeverWhole) {
  constexpr std::int64_t kRows = 1 << 14;
  const auto init = [] { return nn::Embedding::init(random::key(7), kRows, 64); };
  const std::vector<float> expected = init().table.to_vector<float>();
  const nn::Embedding deferred = defer(init);
  std::atomic<std::size_t> largest_read = 0;
  const auto watched = [&](std::span<const ElementRun> runs, std::span<std::byte> bytes) {
    largest_read = std::max(largest_read.load(), bytes.size());
    ASSERT_EQ(runs.size(), 1U);
    std::ranges::copy(std::as_bytes(std::span(expected).subspan(runs[0].first, runs[0].count)),
                      bytes.begin());
  };
  const auto loss = [](const nn::Embedding& words, const data::Examples& batch, nn::Pass& /*pass*/) {
    return nn::Loss{sum(square(words(batch.inputs))), full({}, 1)};
  };
  const ScratchFolder folder;
  const std::int64_t whole = std::ssize(expected) * 4;
  limit(whole * 5 / 8);
  for (const Array& table : {deferred.table, deferred_array(DType::f32, {kRows, 64}, watched)}) {
    const Case model = Case::of("table", nn::Embedding{table}, loss, random_tokens(8, 4, kRows),
                                TensorSplits().add({"table"}));
    auto trainer = model.trainer({1, 8, 1}, optim::sgd(0.0), {.batch = 8});
    trainer.step();
    EXPECT_EQ(trainer.model().at("table").to_vector<float>(), expected);
  }
  EXPECT_EQ(largest_read, whole / 8);

  // It is saved and loaded in parts too.
  const Case model =
      Case::of("table", deferred, loss, random_tokens(8, 4, kRows), TensorSplits().add({"table"}));
  for (const int steps : {1, 2}) {
    EXPECT_EQ(model
                  .trainer({1, 8, 1}, optim::sgd(0.1),
                           {.batch = 8, .steps = steps, .out = folder.path(), .resume = true})
                  .fit()
                  .steps,
              steps);
  }
}

TEST(Defer, GivesTheBitsOfTheFunction) {
  const auto init = [] {
    return std::tuple{
        models::Network::init(
            random::key(3),
            {.kind = "gpt", .outputs = 999, .layers = 1, .heads = 2, .width = 20, .context = 3}),
        nn::Lstm::init(random::key(4), 3, 5),
        transpose(random::uniform(random::key(5), {3, 4}, -1, 2)) + arange(3), Array(2.5), zeros({0, 2})};
  };
  EXPECT_TRUE(same_weights(defer(init), init()));
}

}  // namespace
}  // namespace shoal::test
