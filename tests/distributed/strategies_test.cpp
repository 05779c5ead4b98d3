// Compression and local steps.

#include <csignal>

#include "distributed/fixture.h"

namespace shoal::test {
namespace {

using Strategies = Job;

const std::vector<std::string> kWithWorkerState{"compress=topk:0.05", "compress=powersgd:2", "strategy=local",
                                                "strategy=local outer=1 compress=topk:0.2"};

TEST_F(Strategies, SixteenBitsGiveTheSameResultOnAnyWorkers) {
  complete("worker train steps=20 out=plain");
  for (const std::string kind : {"fp16", "bf16"}) {
    complete("shoal launch -n 3 -- worker train steps=20 die1=9 compress=" + kind + " out=" + kind);
    EXPECT_TRUE(matches_one_process("compress=" + kind, kind));
    EXPECT_FALSE(same_file("model.safetensors", kind, "plain"));
    EXPECT_NEAR(summary("val_loss", kind), summary("val_loss", "plain"), 0.01);
  }
}

TEST_F(Strategies, EachLearnsOnFewerBytes) {
  const std::string train = "shoal launch -n 2 -- worker train steps=120 width=512 shards=2 ";
  complete(train + "out=plain");
  for (const auto& [settings, saving] : {std::pair{"compress=bf16", 1.7},
                                         {"compress=topk:0.02", 3},
                                         {"compress=powersgd:1", 2},
                                         {"strategy=local local=8", 5},
                                         {"strategy=local local=8 outer=1", 5}}) {
    complete(train + settings);
    EXPECT_LT(summary("bytes_sent") * saving, summary("bytes_sent", "plain")) << settings;
    EXPECT_GT(summary("val_accuracy"), 0.85) << settings;
    std::filesystem::remove_all(folder / "run");
  }
}

TEST_F(Strategies, TopKOfEverythingIsThePlainSum) {
  complete("shoal launch -n 2 -- worker train steps=20 shards=2 compress=topk:1");
  EXPECT_TRUE(matches_one_process("shards=2"));
}

TEST_F(Strategies, AResumeRestoresWhatEachWorkerKeeps) {
  for (const std::string& settings : kWithWorkerState) {
    const std::string train = "shoal launch -n 3 --min-workers 3 -- worker train steps=30 " + settings;
    complete(train + " out=whole");
    // The checkpoint of step 10 lies between two averages.
    complete(train + " save=5 die2=13", 128 + SIGKILL);
    EXPECT_THAT(complete(train + " resume=1").err,
                AllOf(HasSubstr("after step 10"), Not(HasSubstr("warning"))));
    EXPECT_TRUE(same_file("model.safetensors", "run", "whole")) << settings;
    for (const char* run : {"run", "whole"}) std::filesystem::remove_all(folder / run);
  }
}

TEST_F(Strategies, ASignalSavesWhatEachWorkerKeeps) {
  const std::string train = "shoal launch -n 2 -- worker train compress=powersgd:2";
  const auto launcher = start(train);
  await_progress(*launcher);
  launcher->send(SIGINT);
  launcher->finish();
  const std::int64_t stopped = steps_of();
  const std::string steps = " steps=" + std::to_string(stopped + 5);
  EXPECT_THAT(complete(train + steps + " resume=1").err, HasSubstr("after step " + std::to_string(stopped)));
  complete(train + steps + " out=whole");
  EXPECT_TRUE(same_file("model.safetensors", "run", "whole"));
}

TEST_F(Strategies, AChangeOfWorkersLosesOnlyTheirOwnStateAndSaysSo) {
  for (const std::string& settings : kWithWorkerState) {
    EXPECT_THAT(complete("shoal launch -n 3 -- worker train steps=60 die0=14 " + settings).err,
                HasSubstr("lost. The result will differ"));
    EXPECT_THAT(complete("shoal launch -n 3 -- worker train steps=120 resume=1 " + settings).err,
                HasSubstr("lost. The result will differ"));
    EXPECT_GT(summary("val_accuracy"), 0.8) << settings;
    std::filesystem::remove_all(folder / "run");
  }
}

TEST_F(Strategies, AWorkerThatWasBehindStillSaysThatLocalProgressIsLost) {
  // Rank 1, which is the first of those that remain, takes the state of rank 2.
  const std::string settings = "steps=70 strategy=local local=64 validate=0 pause1=2 die0=60";
  EXPECT_THAT(complete("shoal launch -n 3 -- worker train " + settings).err,
              HasSubstr("local progress is lost"));
}

TEST_F(Strategies, BadSettingsAreRefused) {
  const std::string train = "shoal train mlp --data images --steps 2 --out run ";
  for (const std::string kind : {"zip", "topk", "topk:0", "topk:2", "topk:nan", "powersgd:1.5", "powersgd:"})
    EXPECT_THAT(complete(train + "--compress " + kind, 2).err, HasSubstr("Choose none, fp16"));
  EXPECT_THAT(complete(train + "--strategy gossip", 2).err,
              HasSubstr("Choose sync, local, ps-async or ps-sync"));
  EXPECT_THAT(complete(train + "--local-steps 4", 2).err, HasSubstr("--strategy local"));
  EXPECT_THAT(complete(train + "--strategy local --outer-momentum 1", 2).err, HasSubstr("below 1"));
  complete(train + "--compress bf16");
  EXPECT_THAT(complete(train + "--resume --compress none", 2).err, HasSubstr("compress is bf16"));
}

}  // namespace
}  // namespace shoal::test
