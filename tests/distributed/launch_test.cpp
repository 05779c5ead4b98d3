// Starting and ending jobs.

#include <csignal>
#include <random>

#include <netinet/in.h>
#include <sys/socket.h>

#include "base/descriptor.h"
#include "distributed/fixture.h"
#include "shoal/device.h"

namespace shoal::test {
namespace {

using Launch = Job;

TEST_F(Launch, PrefixesLogsAndKeepsArgumentsAsTheyAre) {
  const Outcome outcome =
      complete("shoal launch -n 2 -- sh -c", 0,
               {R"sh(echo "$1"; printf "$SHOAL_RANK of $SHOAL_WORKERS" >&2)sh", "sh", "a b; $(c) --help"});
  EXPECT_EQ(outcome.out, "a b; $(c) --help\na b; $(c) --help\n");
  EXPECT_THAT(outcome.err, AllOf(HasSubstr("[0] 0 of 2\n"), HasSubstr("[1] 1 of 2\n")));
}

TEST_F(Launch, SplitsTheCores) {
  const Outcome outcome = complete("env -u SHOAL_CPU_DEVICES shoal launch -n 2 -- shoal devices");
  EXPECT_EQ(lines_of(outcome.out).size(), 2 * std::max(usable_cores() / 2, 1));
}

TEST_F(Launch, ReturnsTheFirstFailureAndEndsTheRest) {
  const Outcome outcome =
      complete("shoal launch -n 3 -- sh -c", 7, {"[ $SHOAL_RANK = 1 ] && exit 7; exec sleep 1000"});
  EXPECT_THAT(outcome.err, HasSubstr("Rank 1 exited with status 7"));
}

TEST_F(Launch, RefusesWhatItCannotDo) {
  EXPECT_THAT(complete("shoal launch -n 2 -- no-such-program", 2).err,
              HasSubstr("cannot run \"no-such-program\""));
  EXPECT_THAT(complete("shoal launch -n 0 -- true", 2).err, HasSubstr("Use 1 to"));
  EXPECT_THAT(complete("shoal launch -n 1 --nodes 2 -- true", 2).err, HasSubstr("--coordinator"));
  EXPECT_THAT(complete("shoal launch -n 1 --coordinator here -- true", 2).err, HasSubstr("HOST:PORT"));
  EXPECT_THAT(complete("shoal launch -n 2 --min-workers 3 -- worker loop", 2).err, HasSubstr("minimum of 3"));
}

TEST_F(Launch, AWorkerThatNeverJoinsIsNamed) {
  const Outcome outcome =
      complete("shoal launch -n 2 -- sh -c", 1, {R"([ $SHOAL_RANK = 1 ] || exec "$0" loop)", TEST_WORKER});
  EXPECT_THAT(outcome.err, HasSubstr("rank 1 exited without joining"));
}

TEST_F(Launch, LeavesNoOrphansWhenItIsKilled) {
  const auto launcher = start("shoal launch -n 2 -- sh -c", {"sleep 1000 & echo grandchild $! >&2; wait"});
  for (const char* line : {"[0] grandchild", "[1] grandchild"}) await_log(*launcher, line);
  std::vector<pid_t> all{processes_of(*launcher, 0).front(), processes_of(*launcher, 1).front()};
  for (const std::string& line : lines_of(launcher->log())) {
    if (line.find("grandchild") != std::string::npos) all.push_back(std::stoi(line.substr(line.rfind(' '))));
  }
  launcher->send(SIGKILL);
  EXPECT_NO_THROW(await([&] { return std::ranges::all_of(all, is_gone); }));
}

TEST_F(Launch, PassesOnASignalAndTheRunResumesExactly) {
  const std::string train =
      "shoal train mlp --data images --hidden 16 --batch 24 --shards 6 --final-lr-fraction 1 --out ";
  const auto launcher = start("shoal launch -n 3 -- " + train + "run --steps 1000000");
  await_progress(*launcher);
  launcher->send(SIGTERM);
  const Outcome outcome = launcher->finish();
  EXPECT_EQ(outcome.status, 128 + SIGTERM) << outcome.err;
  EXPECT_THAT(outcome.err, HasSubstr("keeps the checkpoint"));

  const std::string steps = " --steps " + std::to_string(steps_of() + 5);
  const std::string results = complete("shoal launch -n 2 -- shoal train --out run --resume" + steps).out;
  EXPECT_EQ(results, complete(train + "alone" + steps).out);
  EXPECT_TRUE(same_file("model.safetensors", "run", "alone"));
  EXPECT_TRUE(same_file("metrics.jsonl", "run", "alone"));
}

TEST_F(Launch, TheCommandHasTheBitsOfOneProcess) {
  for (const std::string model :
       {"cnn --data images", "gpt-tiny --data text.txt --layers 1 --context 8 --dropout 0.1"}) {
    const std::string train = "shoal train " + model + " --width 8 --batch 18 --shards 6 --steps 14 --out ";
    complete(train + "alone");
    complete("shoal launch -n 2 -- " + train + "two --devices 2 --bucket-bytes 100");
    complete("shoal launch -n 3 -- " + train + "three");
    for (const std::string run : {"two", "three"})
      EXPECT_TRUE(same_file("model.safetensors", run, "alone")) << model;
    EXPECT_EQ(summary("bytes_sent", "alone"), 0);
    EXPECT_GT(summary("bytes_sent", "two"), 0);
    for (const char* part : {"input_seconds", "compute_seconds", "waiting_seconds"})
      EXPECT_GT(summary(part, "two"), 0);
    for (const char* run : {"alone", "two", "three"}) std::filesystem::remove_all(folder / run);
  }
}

TEST_F(Launch, ThirtyTwoWorkersTrain) {
  const std::string lead = "] at most ";
  int reports = 0;
  for (const std::string& line :
       lines_of(complete("shoal launch -n 32 -- worker train steps=5 shards=32 batch=64 traffic=1").err)) {
    if (line.find(lead) == std::string::npos) continue;
    // It needs five partners and the coordinator, and may have inherited a socket or two.
    EXPECT_LE(std::stoi(line.substr(line.find(lead) + lead.size())), 8) << line;
    ++reports;
  }
  EXPECT_EQ(reports, 32);
  EXPECT_EQ(summary("workers"), 32);
  EXPECT_EQ(summary("recoveries"), 0);
  EXPECT_TRUE(matches_one_process("shards=32 batch=64"));
}

TEST_F(Launch, RunsUnderBothMpisOverBothTransports) {
  for (const std::string mpirun :
       {"mpirun.openmpi --allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo --mca btl self,vader",
        "mpirun.mpich -hosts 127.0.0.1"}) {
    for (const std::string transport : {"gloo", "mpi"}) {
      complete("env UCX_TLS=self,sm SHOAL_TRANSPORT=" + transport + " " + mpirun +
               " -n 3 worker train steps=20 width=2048");
      EXPECT_EQ(summary("workers"), 3) << mpirun << transport;
      EXPECT_TRUE(matches_one_process("width=2048")) << mpirun << transport;
      std::filesystem::remove_all(folder / "run");
    }
  }
  EXPECT_THAT(complete("env SHOAL_TRANSPORT=mpi shoal launch -n 2 -- worker loop", 2).err,
              HasSubstr("no MPI has started"));
}

TEST_F(Launch, TensorFlowsEvaluatorHasNothingToDo) {
  const std::string config =
      R"(TF_CONFIG={"cluster":{"master":["localhost:1"],"worker":["localhost:2"]},"task":{"index":0,"type":"evaluator"}})";
  EXPECT_THAT(complete("env " + config + " worker train").err, HasSubstr("nothing to do"));
  EXPECT_FALSE(std::filesystem::exists(folder / "run"));
}

TEST_F(Launch, RunsUnderTheVariablesOfOtherLaunchers) {
  const std::string port = std::to_string(free_port());
  const std::vector<std::function<std::string(const std::string&)>> styles{
      [&](const std::string& rank) {
        return "RANK=" + rank + " WORLD_SIZE=2 MASTER_ADDR=localhost MASTER_PORT=" + port;
      },
      [&](const std::string& rank) {
        return "SLURM_PROCID=" + rank +
               " SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NODELIST=127.0.0.[1-2],other SLURM_JOB_ID=" + port;
      },
      [&](const std::string& rank) {
        return R"(TF_CONFIG={"cluster":{"chief":["localhost:)" + port +
               R"("],"worker":["localhost:1"]},"task":{"index":0,"type":")" +
               (rank == "0" ? "chief" : "worker") + "\"}}";
      },
      [&](const std::string& rank) {
        return R"(TF_CONFIG={"cluster":{"master":["localhost:)" + port +
               R"("],"worker":["localhost:1"]},"task":{"index":0,"type":")" +
               (rank == "0" ? "master" : "worker") + "\"}}";
      }};
  for (const auto& style : styles) {
    const auto second = start("env " + style("1") + " worker train steps=10");
    complete("env " + style("0") + " worker train steps=10");
    EXPECT_EQ(second->finish().status, 0) << style("1");
    EXPECT_EQ(summary("workers"), 2);
    EXPECT_TRUE(matches_one_process());
    std::filesystem::remove_all(folder / "run");
  }
}

TEST_F(Launch, NamesVariablesThatMakeNoSense) {
  EXPECT_THAT(complete("env RANK=2 WORLD_SIZE=2 worker loop", 2).err, HasSubstr("rank 2 of 2"));
  EXPECT_THAT(complete("env RANK=0 WORLD_SIZE=2 worker loop", 2).err, HasSubstr("SHOAL_COORDINATOR"));
  EXPECT_THAT(complete("env RANK=first WORLD_SIZE=2 worker loop", 2).err, HasSubstr("RANK is \"first\""));
  EXPECT_THAT(complete("env TF_CONFIG={ worker loop", 2).err, HasSubstr("TF_CONFIG cannot be read"));
}

TEST_F(Launch, NamesWhatDiffersBetweenRanks) {
  EXPECT_THAT(complete("shoal launch -n 3 -- worker train data2=1", 2).err,
              AllOf(HasSubstr("data is 200 examples with fingerprint"), HasSubstr("on rank 2, but")));
  EXPECT_THAT(complete("shoal launch -n 2 -- worker train steps=1%", 2).err,
              HasSubstr("steps is 11 on rank 1, but 10 on rank 0"));
  EXPECT_THAT(complete("shoal launch -n 2 -- worker train rate1=1", 2).err, HasSubstr("optimizer"));
  EXPECT_THAT(complete("shoal launch -n 2 -- worker train shards=1%", 2).err,
              HasSubstr("shards is 11 here, but 10"));
}

TEST_F(Launch, AllStartFromTheWeightsOfRankZero) {
  complete("shoal launch -n 2 -- worker train steps=10 weights1=1");
  EXPECT_TRUE(matches_one_process());
  EXPECT_THAT(complete("shoal launch -n 2 -- worker train steps=10", 2).err,
              HasSubstr("already holds a run"));
}

TEST_F(Launch, GarbageAndAWrongTokenDoNotDisturbTheRun) {
  const auto launcher = start("env SHOAL_TOKEN=secret shoal launch -n 2 -- worker train");
  await_progress(*launcher);
  const std::string address = coordinator_of(*launcher);
  std::minstd_rand random(1);
  std::vector<detail::Descriptor> idle;
  for (const std::string start : {"", "GET / HTTP/1.1\r\n\r\n", "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"}) {
    const int socket = idle.emplace_back(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)).get();
    const sockaddr_in to{
        AF_INET, htons(std::stoi(address.substr(address.find(':') + 1))), {htonl(INADDR_LOOPBACK)}, {}};
    ASSERT_EQ(::connect(socket, reinterpret_cast<const sockaddr*>(&to), sizeof to), 0);
    std::string garbage = start;
    std::generate_n(std::back_inserter(garbage), 5000, [&] { return static_cast<char>(random()); });
    ::send(socket, garbage.data(), garbage.size(), MSG_NOSIGNAL);
  }
  for (const std::string token : {"SHOAL_TOKEN=secreT", "SHOAL_TOKEN="}) {
    EXPECT_THAT(
        complete("env " + token + " shoal launch -n 1 --coordinator " + address + " -- worker train", 2).err,
        HasSubstr("refuses this token"));
  }
  await_progress(*launcher);
  stop(*launcher);
  EXPECT_EQ(summary("recoveries"), 0);
  EXPECT_TRUE(matches_one_process());
}

TEST_F(Launch, TwoNodesMeetOverTls) {
  complete(
      "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout key.pem -out "
      "cert.pem "
      "-subj /CN=localhost -addext subjectAltName=DNS:localhost");
  const std::string rest =
      " --coordinator localhost:" + std::to_string(free_port()) + " --nodes 2 -- worker train steps=10";
  const auto host = start("env SHOAL_TLS_CERT=cert.pem SHOAL_TLS_KEY=key.pem shoal launch -n 1" + rest);
  const auto plain =
      start("shoal launch -n 1 --coordinator " + coordinator_of(*host) + " -- worker train steps=10");
  await_log(*plain, "without TLS");
  complete("env SHOAL_TLS_CA=cert.pem shoal launch -n 2" + rest);
  EXPECT_EQ(host->finish().status, 0);
  EXPECT_EQ(summary("workers"), 3);
  EXPECT_TRUE(matches_one_process());
}

}  // namespace
}  // namespace shoal::test
