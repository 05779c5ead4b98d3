// Training on parameter servers.

#include <csignal>
#include <numeric>

#include <nlohmann/json.hpp>

#include "distributed/fixture.h"
#include "shoal/weights.h"
#include "support/checks.h"

namespace shoal::test {
namespace {

class Servers : public Job {
 protected:
  [[nodiscard]] std::vector<int> staleness() const {
    return nlohmann::json::parse(read_file(folder / "run/summary.json")).at("staleness");
  }

  /// Every step was made once, and reported once.
  void expect_each_step_once() const {
    const std::vector<int> counts = staleness();
    EXPECT_EQ(std::reduce(counts.begin(), counts.end()), summary("steps"));
    EXPECT_EQ(steps_of(), summary("steps"));
  }

  void expect_close_weights(const std::string& run, const std::string& other) const {
    const NamedArrays expected = load_weights(folder / other / "model.safetensors").arrays;
    for (const auto& [name, x] : load_weights(folder / run / "model.safetensors").arrays)
      EXPECT_TRUE(all_close(x, expected.at(name), 1e-4)) << name;
  }

  static pid_t server_of(Process& launcher, int index) {
    return processes_of(launcher, index, "Server").back();
  }
};

TEST_F(Servers, LearnAsynchronouslyAndEndWithTheJob) {
  const auto launcher = start(
      "shoal launch -n 3 --ps 2 -- worker train steps=300 strategy=ps-async validate=0 snapshot=70 slow0=2 "
      "slow1=2 slow2=2");
  const std::vector<pid_t> servers{server_of(*launcher, 0), server_of(*launcher, 1)};
  const Outcome outcome = launcher->finish();
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_THAT(outcome.err,
              AllOf(HasSubstr("Server 0 exited with status 0"), HasSubstr("Server 1 exited with status 0")));
  EXPECT_TRUE(std::ranges::all_of(servers, is_gone));
  EXPECT_GT(summary("val_accuracy"), 0.85);
  EXPECT_GT(staleness().size(), 1);
  expect_each_step_once();
}

TEST_F(Servers, KeepToAStalenessBound) {
  complete(
      "shoal launch -n 4 --ps 1 -- worker train steps=100 strategy=ps-async validate=0 staleness=1 slow0=1 "
      "slow1=1 slow2=1 slow3=10");
  EXPECT_LE(staleness().size(), 2);
  expect_each_step_once();
}

TEST_F(Servers, SynchronousStepsMatchAllReduce) {
  // Sliced matrices with a global norm, an embedding, and statistics.
  write_file(folder / "text.txt",
             read_file(folder / "text.txt") + "and the rest of the alphabet: cdfgjknquvxyz");
  for (const std::string model :
       {"shoal train mlp --data images --hidden 4100,8 --clip 0.5 --optimizer momentum --batch 33",
        "shoal train lstm --data text.txt --width 16 --context 4 --batch 4 --optimizer adagrad"}) {
    complete(model + " --steps 12 --shards 2 --out alone");
    complete("shoal launch -n 2 --ps 3 -- " + model +
             " --steps 12 --shards 2 --out run --strategy ps-sync --snapshot-every 5");
    expect_close_weights("run", "alone");
    EXPECT_NEAR(summary("val_loss"), summary("val_loss", "alone"), 1e-5);
    EXPECT_EQ(staleness(), std::vector{12});
    for (const char* run : {"run", "alone"}) std::filesystem::remove_all(folder / run);
  }
  complete("worker train steps=20 shards=3 out=alone");
  complete("shoal launch -n 3 --ps 2 -- worker train steps=20 shards=3 strategy=ps-sync");
  EXPECT_NEAR(summary("val_loss"), summary("val_loss", "alone"), 1e-3);
}

TEST_F(Servers, EmbeddingsMoveAsRows) {
  // The table has 4 MB, which a step would move twice for each worker.
  complete("shoal launch -n 2 --ps 2 -- worker embed steps=50 strategy=ps-sync");
  EXPECT_LT(summary("bytes_sent"), 50 * 1e6);
  complete("worker embed steps=50 out=alone");
  expect_close_weights("run", "alone");
}

TEST_F(Servers, CompressionSavesBytes) {
  const std::string train =
      "shoal launch -n 2 --ps 2 -- worker train steps=300 width=512 validate=0 strategy=ps-sync ";
  complete(train + "out=plain");
  // The weights come back whole.
  for (const auto& [kind, share] : {std::pair{"fp16", 0.85}, {"bf16", 0.85}, {"topk:0.05", 0.7}}) {
    complete(train + "compress=" + kind);
    EXPECT_LT(summary("bytes_sent"), share * summary("bytes_sent", "plain")) << kind;
    EXPECT_GT(summary("val_accuracy"), 0.85) << kind;
    std::filesystem::remove_all(folder / "run");
  }
}

TEST_F(Servers, ALateGradientIsCountedAndItsExamplesAreTrainedOn) {
  complete(
      "shoal launch -n 4 --ps 1 -- worker embed steps=60 rows=64 strategy=ps-sync backups=1 slow3=20 slow0=2 "
      "slow1=2 slow2=2");
  EXPECT_GT(summary("late_gradients"), 0);
  expect_each_step_once();
  // Each example adds its own constant to its own row, whenever it is trained on.
  complete("worker embed steps=60 rows=64 out=alone");
  expect_close_weights("run", "alone");
}

TEST_F(Servers, TheQuorumShrinksWhenWorkersAreGone) {
  EXPECT_THAT(complete("shoal launch -n 4 --ps 2 -- worker embed steps=60 rows=64 snapshot=20 "
                       "strategy=ps-sync backups=1 die2=7 die3=9")
                  .err,
              HasSubstr("2 workers go on"));
  EXPECT_EQ(summary("lost_updates"), 0);
  expect_each_step_once();
  complete("worker embed steps=60 rows=64 out=alone");
  expect_close_weights("run", "alone");
}

TEST_F(Servers, WorkersDieAndJoin) {
  const auto launcher =
      start("shoal launch -n 3 --ps 2 --restarts 1 -- worker train strategy=ps-async validate=0 snapshot=30");
  for (int rank = 0; rank < 3; ++rank) {
    await_progress(*launcher);
    ::kill(processes_of(*launcher, rank).back(), SIGKILL);
    launcher->wait_until([&] {
      const pid_t again = processes_of(*launcher, rank).back();
      return processes_of(*launcher, rank).size() == 2 &&
             std::filesystem::exists(folder / ("in-step-" + std::to_string(again)));
    });
  }
  stop(*launcher);
  EXPECT_EQ(summary("workers"), 3);
  EXPECT_EQ(summary("lost_updates"), 0);
  EXPECT_GT(summary("val_accuracy"), 0.8);
}

TEST_F(Servers, AReplicaTakesOverWithNoUpdateLostOrDoubled) {
  complete("worker embed steps=400 out=alone");
  for (const int victim : {0, 1}) {
    const auto launcher = start(
        "shoal launch -n 3 --ps 2 -- worker embed steps=400 snapshot=400 strategy=ps-async replicas=2 "
        "slow0=10 slow1=10 slow2=10");
    await_progress(*launcher);
    ::kill(server_of(*launcher, victim), SIGKILL);
    const Outcome outcome = launcher->finish();
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    EXPECT_THAT(outcome.err, HasSubstr("takes over"));
    EXPECT_EQ(summary("lost_updates"), 0);
    expect_each_step_once();
    expect_close_weights("run", "alone");
    std::filesystem::remove_all(folder / "run");
  }
}

TEST_F(Servers, ASingleCopyRestartsFromItsSnapshot) {
  complete("worker embed steps=400 out=alone");
  for (const int signal : {SIGKILL, SIGTERM, SIGSTOP}) {
    const auto launcher = start(
        "shoal launch -n 2 --ps 2 --timeout 2 -- worker embed steps=400 snapshot=400 strategy=ps-async "
        "slow0=5 slow1=5");
    await_progress(*launcher);
    ::kill(server_of(*launcher, signal == SIGKILL ? 0 : 1), signal);
    const Outcome outcome = launcher->finish();
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    EXPECT_GE(summary("lost_updates"), 10);
    EXPECT_THAT(outcome.err,
                HasSubstr("snapshot of step 0: " + std::to_string(std::lround(summary("lost_updates"))) +
                          " updates were lost"));
    expect_each_step_once();
    expect_close_weights("run", "alone");
    std::filesystem::remove_all(folder / "run");
  }
}

TEST_F(Servers, ASignalKeepsTheLastSnapshotForAResume) {
  const std::string train = "shoal launch -n 2 --ps 2 -- worker embed rows=64 strategy=ps-async snapshot=7";
  const auto launcher = start(train);
  await_progress(*launcher);
  launcher->send(SIGINT);
  EXPECT_THAT(launcher->finish().err, HasSubstr("Server 1 exited with status 0"));
  const std::string steps = " steps=" + std::to_string(steps_of() + 10);
  EXPECT_THAT(complete(train + steps + " resume=1").err,
              AllOf(HasSubstr("Resuming"), Not(HasSubstr("after step 0"))));
  expect_each_step_once();
  complete("worker embed rows=64 out=alone" + steps);
  expect_close_weights("run", "alone");
}

TEST_F(Servers, TfConfigStartsThem) {
  const auto address = [] { return std::vector{"127.0.0.1:" + std::to_string(free_port())}; };
  nlohmann::json config{{"cluster", {{"ps", address()}, {"chief", address()}, {"worker", address()}}}};
  std::vector<std::unique_ptr<Process>> tasks;
  for (const char* type : {"ps", "chief", "worker"}) {
    config["task"] = {{"type", type}, {"index", 0}};
    tasks.push_back(
        start("env", {"TF_CONFIG=" + config.dump(), TEST_WORKER, "train", "steps=20", "strategy=ps-sync"}));
  }
  for (const auto& task : tasks) EXPECT_EQ(task->finish().status, 0) << task->log();
  expect_each_step_once();
}

TEST_F(Servers, BadSettingsAreRefused) {
  const std::string train = "shoal train mlp --data images --steps 2 --out run ";
  EXPECT_THAT(complete(train + "--strategy ps-async", 2).err, HasSubstr("--ps SERVERS"));
  EXPECT_THAT(complete("shoal launch -n 1 --ps 1 -- " + train + "--strategy ps-sync --replicas 2", 2).err,
              HasSubstr("needs 2 or more"));
  EXPECT_THAT(complete(train + "--strategy ps-async --backups 1", 2).err, HasSubstr("--strategy ps-sync"));
  EXPECT_THAT(complete(train + "--strategy ps-sync --compress powersgd:2", 2).err, HasSubstr("Use fp16"));
  EXPECT_THAT(complete("shoal launch -n 1 --ps 1 -- " + train).err, HasSubstr("servers idle"));
  EXPECT_THAT(complete("shoal launch -n 0 --ps 1 -- " + train, 2).err, HasSubstr("0 workers"));
}

}  // namespace
}  // namespace shoal::test
