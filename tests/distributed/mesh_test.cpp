// Meshes that span processes.

#include <csignal>

#include "distributed/fixture.h"

namespace shoal::test {
namespace {

class MeshJob : public Job {
 protected:
  const std::string gpt =
      "shoal train gpt-tiny --data text.txt --width 16 --layers 2 --context 8 --dropout 0.1 --batch 8 "
      "--shards 4 ";
};

TEST_F(MeshJob, ProcessesGiveTheBitsOfThreads) {
  const std::string cnn = "shoal train cnn --data images --width 4 --hidden 8 --batch 48 --shards 4 ";
  for (const auto& [train, workers] :
       {std::pair<std::string, Words>{gpt + "--mesh data=2,tensor=2,pipe=2 --zero parameters",
                                      {"2", "4", "8"}},
        {gpt + "--mesh data=2,pipe=2 --zero optimizer --schedule gpipe", {"4"}},
        {cnn + "--mesh data=2,tensor=2", {"4"}}}) {
    complete(train + " --steps 6 --out threads");
    for (const std::string& count : workers) {
      complete("shoal launch -n " + count + " -- " + train + " --steps 6 --out run");
      EXPECT_TRUE(same_file("model.safetensors", "run", "threads")) << count << train;
      EXPECT_TRUE(same_file("metrics.jsonl", "run", "threads"));
      EXPECT_GT(summary("bytes_sent"), 0);
      std::filesystem::remove_all(folder / "run");
    }
    std::filesystem::remove_all(folder / "threads");
  }
}

TEST_F(MeshJob, ACheckpointIsDealtOutToAnotherMesh) {
  complete(gpt + "--steps 4 --mesh pipe=2 --out run");
  std::filesystem::copy(folder / "run", folder / "threads", std::filesystem::copy_options::recursive);
  complete("shoal launch -n 2 -- shoal train --resume --steps 9 --mesh tensor=2 --out run");
  complete("shoal train --resume --steps 9 --mesh tensor=2 --out threads");
  EXPECT_TRUE(same_file("model.safetensors", "run", "threads"));
  // Other devices leave the saved mesh behind.
  EXPECT_THAT(complete("shoal train --resume --steps 10 --devices 3 --out run").err,
              HasSubstr("mesh changes from tensor=2"));
}

TEST_F(MeshJob, ALargeCheckpointIsWrittenFromThePartsAsOneProcessWouldWriteIt) {
  // Its largest arrays are read in two pieces, which cut through the rows of both shards.
  const std::string train =
      "shoal train gpt-tiny --data text.txt --width 520 --heads 4 --layers 1 --context 8 --batch 4 --shards "
      "2 "
      "--mesh data=2,tensor=2 --zero optimizer --steps 3 --checkpoint-every 2 --out ";
  complete(train + "threads");
  complete("shoal launch -n 2 -- " + train + "two");
  complete("shoal launch -n 4 -- " + train + "four");
  for (const std::string run : {"two", "four"}) {
    EXPECT_TRUE(same_file("checkpoints/step-000000002.safetensors", run, "threads"));
    EXPECT_TRUE(same_file("checkpoints/step-000000003.safetensors", run, "threads"));
  }
}

TEST_F(MeshJob, ACheckpointNeedsNoTemporaryFile) {
  const Outcome outcome =
      complete("env TMPDIR=missing shoal launch -n 2 -- worker train zero=parameters steps=9 save=4", 1);
  // Only the final weights are gathered there.
  EXPECT_THAT(outcome.err, HasSubstr("TMPDIR chooses the folder"));
  EXPECT_TRUE(std::filesystem::exists(folder / "run/checkpoints/step-000000008.safetensors"));
}

TEST_F(MeshJob, AWorkerThatIsLostWhileACheckpointIsWrittenChangesNoBit) {
  const std::string train =
      "worker train zero=parameters width=70000 batch=12 examples=24 shards=2 steps=6 save=2 validate=0 ";
  complete("shoal launch -n 2 -- " + train + "out=calm");
  // The callback that kills runs right after the checkpoint has begun.
  for (const std::string fault : {"die0=4", "die1=4"}) {
    EXPECT_THAT(complete("shoal launch -n 2 -- " + train + "once=1 " + fault).err,
                testing::ContainsRegex("2 workers go on after step [24]"));
    EXPECT_TRUE(same_file("model.safetensors", "run", "calm")) << fault;
    std::filesystem::remove_all(folder / "run");
  }
}

TEST_F(MeshJob, PartsThatAreNotFiniteAreNotSaved) {
  const Outcome outcome = complete(
      "shoal launch -n 2 -- " + gpt + "--mesh tensor=2 --lr 1e39 --steps 3 --checkpoint-every 1 --out run",
      1);
  EXPECT_THAT(outcome.err, AllOf(HasSubstr("is not finite after step 1"), HasSubstr("checkpoint of step 0")));
  EXPECT_FALSE(std::filesystem::exists(folder / "run/checkpoints/step-000000001.safetensors"));
}

TEST_F(MeshJob, EachFolderGetsTheWholeCheckpoint) {
  const std::string train =
      "worker train zero=parameters width=70000 batch=12 examples=24 shards=2 steps=5 save=2 validate=1 "
      "patience=9 ";
  complete("shoal launch -n 2 -- " + train + "out=one");
  complete("shoal launch -n 2 -- " + train + "out=own%");
  for (const std::string run : {"own0", "own1"})
    EXPECT_TRUE(same_file("checkpoints/step-000000004.safetensors", run, "one"));
}

TEST_F(MeshJob, ACheckpointIsWrittenFromThePartsOverMpiToo) {
  const std::string train =
      "worker train zero=parameters width=70000 batch=12 examples=24 shards=2 steps=5 save=2 validate=0 ";
  complete("shoal launch -n 2 -- " + train + "out=gloo");
  complete("env UCX_TLS=self,sm SHOAL_TRANSPORT=mpi mpirun.mpich -hosts 127.0.0.1 -n 2 " + train);
  EXPECT_TRUE(same_file("checkpoints/step-000000004.safetensors", "run", "gloo"));
}

TEST_F(MeshJob, AReplicaWithOtherWeightsIsNamedAndNothingIsSaved) {
  const std::string train = "shoal launch -n 6 -- worker train tensor=2 steps=4 save=2 faulty=1 ";
  complete(train + "out=sound");
  EXPECT_THAT(complete(train + "faulty1=1", 2).err,
              HasSubstr("after step 2, the weights of rank 1 differ from those of rank 3"));
  EXPECT_FALSE(std::filesystem::exists(folder / "run/checkpoints/step-000000002.safetensors"));
}

TEST_F(MeshJob, TheLauncherReplacesALostWorkerAndAllGoBackToTheCheckpoint) {
  const std::string train = "worker train zero=parameters steps=40 save=7 patience=9 ";
  complete("shoal launch -n 3 -- " + train + "out=calm");
  for (const std::string fault : {"die0=16", "die2=16", "freeze1=16"}) {
    const Outcome outcome = complete("shoal launch -n 3 --timeout 3 -- " + train + "once=1 " + fault);
    EXPECT_THAT(outcome.err, HasSubstr("3 workers go on after step 14"));
    EXPECT_EQ(summary("recoveries"), 1);
    EXPECT_TRUE(same_file("model.safetensors", "run", "calm")) << fault;
    EXPECT_TRUE(same_file("metrics.jsonl", "run", "calm"));
    std::filesystem::remove_all(folder / "run");
  }
}

TEST_F(MeshJob, AReplacementMayCallSaveCheckpointWhileTheOthersAreInFit) {
  const std::string train =
      "shoal launch -n 2 -- worker train zero=parameters steps=12 save=5 saves_first=1 ";
  complete(train + "out=calm");
  EXPECT_THAT(complete(train + "once=1 die1=7").err, HasSubstr("2 workers go on after step 5"));
  EXPECT_TRUE(same_file("model.safetensors", "run", "calm"));
}

TEST_F(MeshJob, AWorkerThatIsLostBetweenAnUpdateAndItsCheckpointIsReplaced) {
  const std::string train =
      "shoal launch -n 2 -- worker train zero=parameters steps=6 save=2 validate=0 faulty=1 ";
  complete(train + "out=calm");
  // The model has six parameters, so that is the last part of the fourth update.
  EXPECT_THAT(complete(train + "fatal1=24").err, HasSubstr("2 workers go on after step 2"));
  EXPECT_TRUE(same_file("model.safetensors", "run", "calm"));
}

TEST_F(MeshJob, AnotherHostReplacesItsOnlyWorkerIfThatDiesBeforeAnyTrainerExists) {
  const std::string train = "worker train zero=optimizer steps=10 ";
  const std::string launch =
      "shoal launch -n 1 --nodes 2 --coordinator 127.0.0.1:" + std::to_string(free_port()) + " -- " + train +
      "held0=1 early1=1";
  const auto host = start(launch);
  await_log(*host, "Hosting");
  const auto second = start(launch);
  await_log(*second, "Rank 1 was killed");
  write_file(folder / "go", "");
  EXPECT_EQ(second->finish().status, 0);
  EXPECT_EQ(host->finish().status, 0);
  complete("shoal launch -n 2 -- " + train + "out=calm");
  EXPECT_TRUE(same_file("model.safetensors", "run", "calm"));
}

TEST_F(MeshJob, AWorkerThatKeepsDyingEndsTheJob) {
  const Outcome outcome =
      complete("shoal launch -n 2 -- worker train zero=optimizer steps=40 save=7 die1=9", 128 + SIGKILL);
  EXPECT_THAT(outcome.err, AllOf(HasSubstr("leaves 1 of at least 2 workers"),
                                 HasSubstr("checkpoint of step 7"), HasSubstr("--resume")));
}

TEST_F(MeshJob, AStopSavesWhatAllWorkersHold) {
  const auto launcher =
      start("shoal launch -n 2 -- " + gpt + "--mesh pipe=2 --steps 1000000 --final-lr-fraction 1 --out run");
  await_progress(*launcher);
  launcher->send(SIGTERM);
  EXPECT_EQ(launcher->finish().status, 128 + SIGTERM);
  const std::int64_t steps = steps_of();
  EXPECT_THAT(complete("shoal train --resume --out run --steps " + std::to_string(steps + 1)).err,
              HasSubstr("after step " + std::to_string(steps) + "."));
}

}  // namespace
}  // namespace shoal::test
