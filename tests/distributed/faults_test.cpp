// Workers that die, freeze, lag, come late or break the rules of collectives.

#include <csignal>
#include <random>

#include "distributed/fixture.h"

namespace shoal::test {
namespace {

using Faults = Job;

TEST_F(Faults, EachRankInTurnCanBeKilled) {
  for (const std::string rank : {"0", "1", "2"}) {
    // Step 14 is validated and saved too.
    const Outcome outcome = complete("shoal launch -n 3 -- worker train steps=30 save=7 die" + rank + "=13");
    EXPECT_THAT(outcome.err, HasSubstr("rank " + rank + " died. 2 workers go on after step 13"));
    EXPECT_EQ(summary("recoveries"), 1);
    EXPECT_TRUE(matches_one_process());
    std::filesystem::remove_all(folder / "run");
  }
}

TEST_F(Faults, TheLastWorkerFinishesAlone) {
  complete("shoal launch -n 3 -- worker train steps=30 die0=5 die1=30");
  EXPECT_EQ(summary("workers"), 1);
  EXPECT_TRUE(matches_one_process());
}

TEST_F(Faults, EarlyStoppingSurvivesALoss) {
  complete("shoal launch -n 3 -- worker train patience=2 die0=15");
  complete("worker train patience=2 out=alone");
  EXPECT_TRUE(same_file("model.safetensors", "run", "alone"));
}

TEST_F(Faults, ALoopOfOnesOwnSurvivesToo) {
  EXPECT_EQ(complete("shoal launch -n 3 -- worker loop die0=4 die2=20").out, complete("worker loop").out);
}

TEST_F(Faults, ASoakOfKillsAndRejoinsChangesNothing) {
  const auto launcher = start("shoal launch -n 3 --restarts 50 -- worker train save=20");
  await_progress(*launcher);
  const auto in_step = [&](int rank) {
    return std::filesystem::exists(folder /
                                   ("in-step-" + std::to_string(processes_of(*launcher, rank).back())));
  };
  std::minstd_rand random(50);
  for (int kill = 0; kill < 50; ++kill) {
    const auto victim = static_cast<int>(random() % 3);
    // One with the state has to stay. The victim may be starting, joining or training.
    launcher->wait_until([&] { return in_step((victim + 1) % 3) || in_step((victim + 2) % 3); });
    if (random() % 2 == 0) launcher->wait_until([&] { return in_step(victim); });
    launcher->wait_until(
        [&, goal = steps_of() + random() % 20] { return steps_of() >= static_cast<std::int64_t>(goal); });
    const pid_t process = processes_of(*launcher, victim).back();
    ::kill(process, SIGKILL);
    launcher->wait_until([&] { return processes_of(*launcher, victim).back() != process; });
  }
  launcher->wait_until([&] { return in_step(0) && in_step(1) && in_step(2); });
  stop(*launcher);
  EXPECT_EQ(summary("workers"), 3);
  EXPECT_GT(summary("recoveries"), 0);
  EXPECT_TRUE(matches_one_process());
}

TEST_F(Faults, AFrozenWriterIsReplacedAndComesBack) {
  // With one worker at first, that is the one that writes.
  const auto launcher = start("shoal launch -n 1 --timeout 2 -- worker train");
  await_progress(*launcher);
  const auto late =
      start("shoal launch -n 2 --coordinator " + coordinator_of(*launcher) + " -- worker train");
  await_log(*launcher, "3 workers go on");
  const pid_t frozen = processes_of(*launcher, 0).back();
  ::kill(frozen, SIGSTOP);
  await_log(*late, "rank 0 sent no heartbeat for 2 s. 2 workers go on");
  await_progress(*launcher);
  ::kill(frozen, SIGCONT);
  launcher->wait_until([&] {
    return launcher->log().find("workers go on", launcher->log().find("It joins again")) != std::string::npos;
  });
  await_progress(*launcher);
  stop(*launcher);
  EXPECT_EQ(late->finish().status, 0);
  EXPECT_EQ(summary("workers"), 3);
  EXPECT_TRUE(matches_one_process());
}

TEST_F(Faults, AWorkerThatNeverWakesIsEndedWithTheJob) {
  const auto launcher = start("shoal launch -n 3 --timeout 2 -- worker train steps=30 freeze1=10");
  const pid_t frozen = processes_of(*launcher, 1).back();
  EXPECT_EQ(launcher->finish().status, 0);
  EXPECT_TRUE(is_gone(frozen));
  EXPECT_TRUE(matches_one_process());
}

TEST_F(Faults, ALongStepIsNoFreeze) {
  complete("shoal launch -n 2 --timeout 2 -- worker train steps=10 pause1=5");
  EXPECT_EQ(summary("recoveries"), 0);
}

TEST_F(Faults, ShardsMoveAwayFromASlowWorker) {
  const std::string log = complete("shoal launch -n 2 -- worker train steps=20 shards=12 slow1=20").err;
  const auto shards_read = [&](const std::string& lead) {
    return std::stoi(log.substr(log.find(lead) + lead.size()));
  };
  EXPECT_GT(shards_read("[0] read "), shards_read("[1] read ") * 3 / 2);
  EXPECT_TRUE(matches_one_process("shards=12"));
}

TEST_F(Faults, AStragglerIsNamed) {
  const auto launcher = start("shoal launch -n 2 -- worker train shards=2 slow1=100");
  await_log(*launcher, "Rank 1 is a straggler");
  stop(*launcher);
}

TEST_F(Faults, ALateWorkerWithOtherDataIsTurnedAway) {
  const auto launcher = start("shoal launch -n 2 -- worker train");
  await_progress(*launcher);
  EXPECT_THAT(
      complete("shoal launch -n 1 --coordinator " + coordinator_of(*launcher) + " -- worker train data2=1", 2)
          .err,
      HasSubstr("data is"));
  await_progress(*launcher);
  EXPECT_THAT(stop(*launcher).err, HasSubstr("rank 2 may not join"));
  EXPECT_TRUE(matches_one_process());
}

TEST_F(Faults, ALateWorkerWhoseFolderIsAheadKeepsIt) {
  complete("worker train steps=1000 out=ahead");
  const std::string metrics = read_file(folder / "ahead/metrics.jsonl");
  const auto launcher = start("shoal launch -n 1 -- worker train steps=1000 slow0=20");
  const std::string late = "shoal launch -n 1 --coordinator " + coordinator_of(*launcher);
  await_progress(*launcher);
  EXPECT_THAT(complete(late + " -- worker train steps=1000 out=ahead resume=1", 2).err,
              HasSubstr("ahead has reached step 1000, but the job is at step"));
  stop(*launcher);
  EXPECT_EQ(read_file(folder / "ahead/metrics.jsonl"), metrics);
}

TEST_F(Faults, NoWorkerInheritsAFolderThatAnotherRefused) {
  complete("worker train steps=10");
  std::filesystem::copy(folder / "run", folder / "before", std::filesystem::copy_options::recursive);
  EXPECT_THAT(complete("shoal launch -n 3 --restarts 3 -- worker train steps=20", 2).err,
              HasSubstr("already holds a run"));
  for (const char* file : {"model.safetensors", "metrics.jsonl"})
    EXPECT_TRUE(same_file(file, "run", "before"));
}

TEST_F(Faults, ARestartThatComesTooLateIsEndedWithTheJob) {
  const std::string script =
      "test $SHOAL_RESTARTS = 0 || exec sleep 1000; exec $0 train steps=30 die1=5 slow0=10";
  EXPECT_THAT(complete("shoal launch -n 2 --restarts 1 -- sh -c", 0, {script, TEST_WORKER}).err,
              HasSubstr("The job has ended before rank 1 could join it."));
}

TEST_F(Faults, BelowTheMinimumTheOthersWaitForARestart) {
  complete("shoal launch -n 2 --min-workers 2 --restarts 1 -- worker train steps=30 once=1 die1=12");
  EXPECT_EQ(summary("workers"), 2);
  EXPECT_TRUE(matches_one_process());
}

TEST_F(Faults, BelowTheMinimumAllExitAndTheResumeIsExact) {
  const Outcome outcome =
      complete("shoal launch -n 3 --min-workers 3 -- worker train steps=30 save=5 die1=12", 128 + SIGKILL);
  EXPECT_THAT(outcome.err,
              AllOf(HasSubstr("[0] rank 1 died, which leaves 2 of at least 3"), HasSubstr("--resume")));
  complete("shoal launch -n 2 -- worker train steps=30 resume=1");
  EXPECT_TRUE(matches_one_process());
}

TEST_F(Faults, AWorkerWithOtherWeightsIsNamedAndTakesTheMajoritys) {
  complete("worker embed steps=20 rows=4096 out=alone");
  for (const auto& [rank, step] : {std::pair{"0", "10"}, {"2", "20"}}) {
    EXPECT_THAT(complete(std::string("shoal launch -n 3 -- worker embed steps=20 rows=4096 save=5 spoil") +
                         rank + "=" + step)
                    .err,
                HasSubstr(std::string("the weights of rank ") + rank + " differ"));
    EXPECT_TRUE(same_file("model.safetensors", "run", "alone"));
    std::filesystem::remove_all(folder / "run");
  }
  EXPECT_THAT(start("shoal launch -n 2 -- worker embed steps=20 rows=4096 save=5 spoil0=10")->finish().err,
              HasSubstr("No majority"));
  complete("worker embed steps=20 rows=4096 resume=1");
  EXPECT_TRUE(same_file("model.safetensors", "run", "alone"));
}

TEST_F(Faults, ALargeCheckpointHoldsItsOwnStepThoughTrainingGoesOn) {
  // The table has 16 MiB, and each step changes it.
  const std::string embed = "worker embed rows=262144 steps=12 ";
  complete(embed + "out=alone");
  for (const std::string layout : {"", "zero=parameters "}) {
    complete("shoal launch -n 2 -- " + embed + layout + "save=3");
    for (const char* file : {"checkpoints/step-000000012.safetensors", "model.safetensors", "summary.json"})
      ASSERT_TRUE(std::filesystem::remove(folder / "run" / file)) << file;
    EXPECT_THAT(complete(embed + "resume=1").err, HasSubstr("after step 9")) << layout;
    EXPECT_TRUE(same_file("model.safetensors", "run", "alone")) << layout;
    std::filesystem::remove_all(folder / "run");
  }
}

TEST_F(Faults, AResumeTakesTheNewestCheckpointOfAnyHost) {
  complete("shoal launch -n 3 -- worker train out=host% steps=30 save=4 die0=6 die2=13");
  std::filesystem::remove_all(folder / "host2");
  const Outcome outcome = complete("shoal launch -n 3 -- worker train out=host% steps=31 resume=1");
  EXPECT_THAT(outcome.err, HasSubstr("Resuming host1 after step 30"));
  // It holds the line of this job's only step.
  EXPECT_EQ(steps_of("host2"), 1);
  EXPECT_TRUE(matches_one_process("", "host1"));
  for (const char* host : {"host0", "host2"}) EXPECT_TRUE(same_file("model.safetensors", host, "host1"));
}

TEST_F(Faults, EveryRankNamesACollectiveThatDiffers) {
  for (const auto& [fault, culprit] : {std::pair{"sizes", "(f32[98])"}, {"extra", "barrier"}}) {
    const std::vector<std::string> lines =
        lines_of(start(std::string("shoal launch -n 3 -- worker ") + fault)->finish().err);
    for (const char* rank : {"[0] ", "[1] ", "[2] "}) {
      EXPECT_THAT(lines, ::testing::Contains(AllOf(::testing::StartsWith(rank),
                                                   HasSubstr("rank 0 is in psum"), HasSubstr("(f32[100])"),
                                                   HasSubstr("rank 1 is in"), HasSubstr(culprit))));
    }
  }
}

TEST_F(Faults, TheOthersSayWhichRankLeft) {
  EXPECT_THAT(complete("shoal launch -n 3 -- worker leave", 1).err,
              AllOf(HasSubstr("[0] rank 1 left the job"), HasSubstr("[2] rank 1 left the job")));
}

TEST_F(Faults, TheOthersHearWhatARankThrew) {
  EXPECT_THAT(complete("shoal launch -n 3 -- worker throw", 2).err,
              AllOf(HasSubstr("[1] row 7 is bad."), HasSubstr("[0] rank 1 failed: row 7 is bad."),
                    HasSubstr("[2] rank 1 failed: row 7 is bad.")));
}

}  // namespace
}  // namespace shoal::test
