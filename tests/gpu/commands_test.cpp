// The built-in models on GPUs, through the command.

#include <csignal>

#include "gpu/fixture.h"
#include "shoal/weights.h"

namespace shoal::test {
namespace {

using ::testing::HasSubstr;

// Plain steps that are large from the start, so that a wrong gradient shows in the weights.
const std::string kSteps = " --shards 4 --steps 4 --optimizer sgd --warmup-steps 0";
const std::string kCnn = "train cnn --data images --hidden 8 --batch 8" + kSteps;
const std::string kMlp = "train mlp --data images --hidden 16 --batch 8 --dropout 0.1" + kSteps;
const std::string kText = " --data text.txt --layers 2 --width 16 --context 8 --batch 4" + kSteps;
const std::string kGpt = "train gpt-tiny --heads 2" + kText;
const std::string kRate = " --lr 0.05";

class OnGpu : public GpuCommand {
 protected:
  /// Trains into "cpu", and leaves the untrained weights in "start".
  void train_on_cpu(const std::string& line) {
    run(line + " --out start --devices cpu:0 --lr 1e-30");
    run(line + " --out cpu --devices cpu:0" + kRate);
  }

  /// Each tensor has moved as on the CPU, within a share of that move.
  void expect_moves_of_cpu(const std::string& run, double share) const {
    const auto weights = [&](const std::string& name) {
      return load_weights(folder / name / "model.safetensors").arrays;
    };
    const NamedArrays start = weights("start");
    const NamedArrays expected = weights("cpu");
    for (const auto& [name, actual] : weights(run)) {
      const double moved = distance(expected.at(name), start.at(name));
      EXPECT_GT(moved, 0) << name;
      EXPECT_LE(distance(actual, expected.at(name)), share * moved + 1e-6) << name << " of " << run;
    }
  }
};

class Model : public OnGpu, public ::testing::WithParamInterface<std::string> {};

TEST_P(Model, TrainsAsOnTheCpuAndGivesTheSameBitsOnAnyNumberOfGpus) {
  train_on_cpu(GetParam());
  run(GetParam() + kRate + " --out one --devices 1");
  run(GetParam() + kRate + " --out three --devices gpu:0,gpu:1,gpu:3");
  // Only a GPU rounds convolutions, and that changes which pixel some windows pool.
  const double in_bf16 = GetParam().starts_with(kCnn) ? 0.1 : 0.03;
  expect_moves_of_cpu("one", GetParam().find("bf16") == std::string::npos ? 1e-3 : in_bf16);
  EXPECT_TRUE(same_file("model.safetensors", "one", "three"));
}

INSTANTIATE_TEST_SUITE_P(BuiltIn, Model,
                         ::testing::Values(kMlp, kCnn, kGpt, kCnn + " --dtype bf16",
                                           kGpt + " --dtype bf16 --remat", "train lstm" + kText));

TEST_F(OnGpu, ProcessesGiveTheBitsOfOne) {
  run(kMlp + " --out alone --devices 1");
  for (const std::string workers : {"2", "3"}) {
    run("launch -n " + workers + " -- shoal " + kMlp + " --devices 1 --out job" + workers);
    EXPECT_TRUE(same_file("model.safetensors", "alone", "job" + workers));
  }
}

TEST_F(OnGpu, GradientsThatLeaveInSeveralBucketsGiveTheBitsOfOneProcess) {
  // Two of the weights have over 4 MiB.
  const std::string line = "train mlp --data images --hidden 1100,1000,1100 --batch 4 --devices 1" + kSteps;
  run(line + " --out alone");
  run("launch -n 2 -- shoal " + line + " --out job");
  EXPECT_TRUE(same_file("model.safetensors", "alone", "job"));
}

TEST_F(OnGpu, AJobThatLosesAWorkerKeepsItsBits) {
  // Enough steps to outlast the wait for the first.
  const std::string line = "train mlp --data images --hidden 16 --batch 8 --shards 4 --devices 1 --steps " +
                           std::string(is_simulated() ? "150" : "4000") + " --out ";
  run(line + "alone");
  const auto job = start("launch -n 2 -- shoal " + line + "job");
  job->wait_until([&] {
    return std::filesystem::exists(folder / "job/metrics.jsonl") &&
           std::filesystem::file_size(folder / "job/metrics.jsonl") > 0;
  });
  const std::string before = "Rank 1 is process ";
  ::kill(std::stoi(job->log().substr(job->log().find(before) + before.size())), SIGKILL);
  EXPECT_EQ(job->finish().status, 0) << job->log();
  EXPECT_THAT(job->log(), HasSubstr(" on after "));
  EXPECT_TRUE(same_file("model.safetensors", "alone", "job"));
}

TEST_F(OnGpu, CpuDevicesGiveTheBitsOfAHostWithoutCards) {
  for (const std::string& line : {kMlp, kGpt}) {
    run(line + " --devices cpu:0 --out beside");
    EXPECT_EQ(attempt_with("CUDA_VISIBLE_DEVICES=", line + " --out without").status, 0);
    EXPECT_TRUE(same_file("model.safetensors", "beside", "without"));
    for (const char* name : {"beside", "without"}) std::filesystem::remove_all(folder / name);
  }
}

TEST_F(OnGpu, AMeshTrainsAsOneDeviceDoes) {
  train_on_cpu(kGpt);
  run(kGpt + kRate + " --out mesh --mesh tensor=2,pipe=2");
  expect_moves_of_cpu("mesh", 1e-3);
  run("launch -n 2 -- shoal " + kGpt + kRate + " --out job --mesh tensor=2");
  expect_moves_of_cpu("job", 1e-3);
}

TEST_F(OnGpu, ARunEvaluatesAndGeneratesAsOnTheCpu) {
  run(kGpt + " --out run");
  for (const std::string line :
       {"eval run --data text.txt", "generate run --prompt shoal --temperature 0 --length 12"})
    EXPECT_EQ(run(line).out, attempt_with("CUDA_VISIBLE_DEVICES=", line).out);
}

TEST_F(OnGpu, DevicesAreListedAndWhatIsMissingIsNamed) {
  EXPECT_THAT(run("devices").out, ::testing::ContainsRegex("gpu:0 .*iB, compute capability(.|\n)*cpu:0"));
  const auto expect_refusal = [&](const std::string& variables, const std::string& devices,
                                  const std::string& reason) {
    const Outcome outcome = attempt_with(variables, "devices --devices " + devices);
    EXPECT_EQ(outcome.status, 2);
    EXPECT_THAT(outcome.err, HasSubstr(reason));
  };
  expect_refusal("", "gpu:99", "SHOAL_GPU_SPLIT");
  expect_refusal("SIMULATED_CARDS=0 CUDA_VISIBLE_DEVICES=-1", "gpu:0", "finds no card");
  expect_refusal("SHOAL_GPU_MEMORY_FRACTION=2", "gpu:0", "above 0 and up to 1");
  const Outcome capped = attempt_with("SHOAL_GPU_MEMORY_FRACTION=1e-9", kMlp + " --out run");
  EXPECT_THAT(capped.err, ::testing::ContainsRegex("out of memory on gpu:.*this process's limit is"));
}

TEST_F(OnGpu, WorkersShareTheKernelCacheAndItSurvivesDamage) {
  const std::string line =
      "launch -n 2 -- shoal train linear --data images --batch 8 --steps 1 --devices 1 --out ";
  EXPECT_EQ(attempt_with("SHOAL_KERNEL_CACHE=cache", line + "first").status, 0);
  const auto written = snapshot(folder / "cache");
  ASSERT_GE(written.size(), 2U);
  std::string flipped = written.begin()->second;
  flipped.back() ^= 1;
  write_file(folder / "cache" / written.begin()->first, flipped);
  write_file(folder / "cache" / written.rbegin()->first, "");
  EXPECT_EQ(attempt_with("SHOAL_KERNEL_CACHE=cache", line + "second").status, 0);
  EXPECT_EQ(snapshot(folder / "cache"), written);
}

}  // namespace
}  // namespace shoal::test
