// The built-in models on GPUs, through the command.

#include "cli/fixture.h"
#include "gpu/helpers.h"
#include "shoal/weights.h"

namespace shoal::test {
namespace {

using ::testing::HasSubstr;

const std::string kCnn = "train cnn --data images --hidden 8 --batch 8 --shards 4 --steps 4";
const std::string kMlp = "train mlp --data images --hidden 16 --batch 8 --shards 4 --steps 4 --dropout 0.1";
const std::string kText = " --data text.txt --layers 2 --width 16 --context 8 --batch 4 --shards 4 --steps 4";
const std::string kGpt = "train gpt-tiny --heads 2" + kText;

class OnGpu : public Command {
 protected:
  void expect_close(const std::string& run, const std::string& other, double tolerance) const {
    const Weights expected = load_weights(folder / other / "model.safetensors");
    for (const auto& [name, weights] : load_weights(folder / run / "model.safetensors").arrays)
      EXPECT_TRUE(all_close(weights, expected.arrays.at(name), tolerance)) << name << " of " << run;
  }

  /// With these variables set.
  [[nodiscard]] Outcome attempt_with(const std::string& variables, const std::string& line) const {
    Process process(folder.path(), Program{words("env " + variables + " shoal " + line)});
    Outcome outcome = process.finish();
    outcome.err = process.log();
    return outcome;
  }
};

class Model : public OnGpu, public ::testing::WithParamInterface<std::string> {};

TEST_P(Model, TrainsAsOnTheCpuAndGivesTheSameBitsOnAnyNumberOfGpus) {
  run(GetParam() + " --out cpu --devices cpu:0");
  run(GetParam() + " --out one --devices 1");
  run(GetParam() + " --out three --devices gpu:0,gpu:1,gpu:3");
  expect_close("one", "cpu", 1e-3);
  EXPECT_TRUE(same_file("model.safetensors", "one", "three"));
}

INSTANTIATE_TEST_SUITE_P(BuiltIn, Model,
                         ::testing::Values(kMlp, kCnn, kGpt, kGpt + " --dtype bf16 --remat",
                                           "train lstm" + kText));

TEST_F(OnGpu, ProcessesGiveTheBitsOfOne) {
  run(kMlp + " --out alone --devices 1");
  for (const std::string workers : {"2", "3"}) {
    run("launch -n " + workers + " -- shoal " + kMlp + " --devices 1 --out job" + workers);
    EXPECT_TRUE(same_file("model.safetensors", "alone", "job" + workers));
  }
}

TEST_F(OnGpu, AMeshTrainsAsOneDeviceDoes) {
  run(kGpt + " --out alone --devices 1");
  run(kGpt + " --out mesh --mesh tensor=2,pipe=2");
  expect_close("mesh", "alone", 1e-3);
  run("launch -n 2 -- shoal " + kGpt + " --out job --mesh tensor=2");
  expect_close("job", "alone", 1e-3);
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
