// Early stopping, and the order of sources that are read in blocks.

#include <algorithm>
#include <numeric>
#include <set>

#include "support/files.h"
#include "support/results.h"
#include "train/fixture.h"

namespace shoal::test {
namespace {

/// Labels that are noise, so that the validation loss soon rises.
data::Source<data::Examples> noise() {
  const auto normal = [](std::uint64_t seed) { return random::normal(random::key(seed), {40, 4}); };
  return data::from_arrays(data::Examples{normal(5), argmax(normal(6))});
}

TrainerOptions patient(const std::filesystem::path& out) {
  return {.batch = 50,
          .shards = 2,
          .epochs = 100,
          .out = out,
          .resume = true,
          .patience = 3,
          .log = [](const std::string& /*line*/) {}};
}

TEST(EarlyStopping, EndsWithTheWeightsThatValidatedBest) {
  const ScratchFolder scratch;
  ClassifierTrainer trainer = classifier_trainer(patient(scratch / "run"));
  std::map<double, std::pair<std::int64_t, Classifier>> by_loss;
  trainer.on_step([&](const StepReport& report) {
    if (report.validation) by_loss.emplace(report.validation->loss, std::pair{report.step, trainer.model()});
  });
  const TrainingSummary summary = trainer.fit(noise());

  const auto& [step, model] = by_loss.begin()->second;
  EXPECT_EQ(summary.best_step, step);
  EXPECT_EQ(summary.steps, step + 3 * 2);
  EXPECT_EQ(summary.validation->loss, by_loss.begin()->first);
  EXPECT_TRUE(same_weights(trainer.model(), model));
  EXPECT_TRUE(same_weights(tree_from_named(model, load_run(scratch / "run").arrays), model));
  EXPECT_TRUE(throws([] { classifier_trainer({.patience = 1}).fit(); }, {"patience", "validate"}));
}

TEST(EarlyStopping, AResumeAfterAnyStepEndsTheSame) {
  const ScratchFolder scratch;
  const TrainingSummary whole = classifier_trainer(patient(scratch / "whole")).fit(noise());
  for (std::int64_t stop = 1; stop < whole.steps; ++stop) {
    const std::filesystem::path out = scratch / std::to_string(stop);
    {
      const TrainerOptions options = patient(out);
      ClassifierTrainer trainer = classifier_trainer(options);
      trainer.on_step([&](const StepReport& report) {
        if (report.step == stop) options.wait.cancellation.cancel();
      });
      EXPECT_THROW(trainer.fit(noise()), Cancelled);
    }
    classifier_trainer(patient(out)).fit(noise());
    for (const char* name : {"model.safetensors", "summary.json"})
      EXPECT_TRUE(read_result(out / name) == read_result(scratch / "whole" / name))
          << name << " after " << stop;
  }
}

TEST(BlockShuffle, AnEpochTakesEachExampleOnceAndFewBlocksAtATime) {
  constexpr std::int64_t kSize = 4 * 1024 + 3;
  const data::Source<data::Examples> all = points(kSize);
  std::vector<std::int64_t> order;
  const data::Source<data::Examples> source{.size = kSize,
                                            .read =
                                                [&](data::Indices indices) {
                                                  order.insert(order.end(), indices.begin(), indices.end());
                                                  return all.read(indices);
                                                },
                                            .block = 4};
  ClassifierTrainer trainer(Classifier::init(), &Classifier::loss, optim::sgd(0.01), source,
                            {.batch = 1024, .shards = 1});
  std::vector<std::vector<std::int64_t>> epochs;
  for (int epoch = 0; epoch < 2; ++epoch) {
    order.clear();
    for (int step = 0; step < 5; ++step) trainer.step();
    epochs.push_back(order);
    std::set<std::int64_t> blocks;
    for (int i = 0; i < 1024; ++i) blocks.insert(order[i] / 4);
    EXPECT_EQ(blocks.size(), 256);
    EXPECT_GT(*blocks.rbegin(), 512);
    std::ranges::sort(order);
    std::vector<std::int64_t> each(kSize);
    std::iota(each.begin(), each.end(), 0);
    EXPECT_EQ(order, each);
  }
  EXPECT_NE(epochs[0], epochs[1]);
}

}  // namespace
}  // namespace shoal::test
