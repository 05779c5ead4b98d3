// A Trainer whose batches come from a Dataset, or from a source that draws them at random.

#include <mutex>
#include <set>
#include <thread>

#include <gmock/gmock.h>

#include "support/files.h"
#include "train/fixture.h"

namespace shoal::test {
namespace {

using data::Dataset;
using ::testing::ElementsAre;

/// 100 points in batches of 32, 32, 32 and 4, in another order on each pass.
Dataset point_batches() {
  const Array inputs = random::normal(random::key(3), {100, 4});
  return Dataset::from_tensor_slices({inputs, argmax(inputs)}).shuffle(50, 1).batch(32).prefetch(2);
}

auto trainer_on(const Dataset& batches, const TrainerOptions& options, double rate = 0.02) {
  return Trainer(Classifier::init(), &Classifier::loss, optim::adam(rate), batches, options);
}

/// After one step of a rate of 1 the model is 0 minus the sum of the batch, and so on.
nn::Loss sum_loss(const Array& total, const Array& numbers) {
  return {total * sum(astype(numbers, DType::f32)), Array(1.0F)};
}

TEST(TrainingOnDatasets, UsesEachElementOnceInEachEpoch) {
  Trainer trainer(Array(0.0F), sum_loss, optim::sgd(1.0), Dataset::range(100).batch(32),
                  {.shards = 3, .epochs = 2});
  EXPECT_EQ(trainer.total_steps(), 0);
  const TrainingSummary summary = trainer.fit(Dataset::range(10).batch(3));
  EXPECT_EQ(summary.steps, 8);
  EXPECT_EQ(summary.examples, 200);
  EXPECT_EQ(summary.history[3].epoch, 0);
  EXPECT_EQ(summary.history[4].epoch, 1);
  EXPECT_EQ(summary.history[4].examples, 132);
  EXPECT_NEAR(trainer.model().item<double>(), -2 * 4950, 1e-2);
  EXPECT_NEAR(summary.validation->loss * summary.validation->count, 45 * trainer.model().item<double>(), 1);
}

TEST(TrainingOnDatasets, KeepsItsBitsOnAnyDevicesAndThroughResumes) {
  auto whole = trainer_on(point_batches(), {.shards = 2, .epochs = 3, .devices = first_devices(1)});
  EXPECT_EQ(whole.fit().steps, 12);
  const ScratchFolder folder;
  TrainerOptions options{.shards = 2,
                         .epochs = 3,
                         .devices = first_devices(2),
                         .out = folder / "run",
                         .resume = true,
                         .log = [](const std::string& /*line*/) {}};
  for (const std::int64_t stop : {1, 4, 6, 0}) {
    options.stop_after = stop;
    trainer_on(point_batches(), options).fit();
  }
  auto finished = trainer_on(point_batches(), options);
  EXPECT_EQ(finished.fit().examples, 300);
  EXPECT_TRUE(same_weights(finished.model(), whole.model()));
}

TEST(TrainingOnDatasets, AResumeNoticesOtherDataAndAFinishedRunAnotherOptimizer) {
  const ScratchFolder folder;
  const TrainerOptions options{.out = folder / "run", .resume = true};
  trainer_on(point_batches(), options).fit();
  EXPECT_TRUE(throws([&] { trainer_on(point_batches().skip(1), options); }, {"cannot resume", "data"}));
  EXPECT_TRUE(throws([&] { trainer_on(point_batches(), options, 0.5); }, {"it has finished", "optimizer"}));
}

TEST(TrainingOnDatasets, AStepThatFailedGetsItsBatchWhenItIsTriedAgain) {
  bool has_failed = false;
  const auto flaky = [&](const Array& batch) {
    if (batch[0].item<int>() == 4 && !std::exchange(has_failed, true)) throw IoError("the disk is away");
    return batch;
  };
  Trainer trainer(Array(0.0F), sum_loss, optim::sgd(1.0), Dataset::range(8).batch(2).map(flaky),
                  {.shards = 1});
  EXPECT_THROW(trainer.fit(), IoError);
  EXPECT_EQ(trainer.fit().steps, 4);
  EXPECT_EQ(trainer.model().item<double>(), -28);
}

TEST(TrainingOnDatasets, AQueueTrainsUntilItIsClosedAndSaysThatItCannotBeSaved) {
  const ScratchFolder folder;
  const data::FIFOQueue queue({.capacity = 3});
  const std::jthread producer([&] {
    for (int i = 0; i < 10; ++i) queue.enqueue(array({i})[0]);
    queue.close();
  });
  std::vector<std::string> log;
  Trainer trainer(
      Array(0.0F), sum_loss, optim::sgd(1.0), Dataset::from_queue(queue).batch(4),
      {.shards = 1, .out = folder / "run", .log = [&](const std::string& line) { log.push_back(line); }});
  EXPECT_THAT(log, ElementsAre(::testing::HasSubstr("position cannot be saved")));
  EXPECT_EQ(trainer.fit().steps, 3);
  EXPECT_EQ(trainer.model().item<double>(), -45);
  EXPECT_THROW(trainer.step(), OutOfRange);
}

TEST(TrainingOnDatasets, MistakesNameTheirCause) {
  const auto refuses = [](const Dataset& dataset, const TrainerOptions& options,
                          const std::string& fragment) {
    return throws([&] { Trainer(Array(0.0F), sum_loss, optim::sgd(1.0), dataset, options).fit(dataset); },
                  {fragment});
  };
  const Dataset batches = Dataset::range(8).batch(4);
  EXPECT_TRUE(refuses(Dataset::range(8), {}, "Add a stage `batch`"));
  EXPECT_TRUE(refuses(batches.take(0), {}, "no elements"));
  EXPECT_TRUE(refuses(Dataset::from_tensors(data::Bytes("a")).batch(1), {}, "only arrays"));
  EXPECT_TRUE(refuses(batches, {.batch = 2}, "the first has 4 rows"));
  EXPECT_TRUE(refuses(batches, {.patience = 2}, "eval_every"));
  EXPECT_TRUE(refuses(batches, {.strategy = TrainingStrategy::local}, "Set steps"));
  EXPECT_TRUE(refuses(batches.repeat(), {.steps = 3}, "not all of it can be scored"));
  EXPECT_TRUE(
      throws([&] { Trainer(Array(0.0F), sum_loss, optim::sgd(1.0), batches.repeat(), {.epochs = 2}).fit(); },
             {"Set steps"}));
}

TEST(DrawnExamples, HaveSeedsThatFollowTheRunsSeedTheStepAndTheExample) {
  const auto seeds_of = [](int shards, std::uint64_t seed) {
    std::mutex mutex;
    std::set<std::pair<std::int64_t, std::uint64_t>> seen;
    data::Source<Array> source = data::from_arrays(arange(4));
    source.draw = [&, read = source.read](data::Indices indices, data::Seeds seeds) {
      const std::lock_guard lock(mutex);
      for (std::size_t i = 0; i < indices.size(); ++i) seen.emplace(indices[i], seeds[i]);
      return read(indices);
    };
    Trainer(Array(0.0F), sum_loss, optim::sgd(1.0), source,
            {.batch = 4, .shards = shards, .epochs = 3, .seed = seed})
        .fit(source);
    return seen;
  };
  EXPECT_EQ(seeds_of(1, 0).size(), 12);
  EXPECT_EQ(seeds_of(4, 0), seeds_of(1, 0));
  EXPECT_NE(seeds_of(1, 1), seeds_of(1, 0));
}

}  // namespace
}  // namespace shoal::test
