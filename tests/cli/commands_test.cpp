#include <nlohmann/json.hpp>

#include "cli/fixture.h"
#include "shoal/training_history.h"
#include "shoal/weights.h"

namespace shoal::test {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;
using ::testing::HasSubstr;

constexpr const char* kSmallMlp = "train mlp --data images --hidden 16 --batch 32 ";
constexpr const char* kSmallGpt = "train gpt-tiny --data text.txt --layers 1 --width 16 --context 8 ";

TEST_F(Command, ListsDevices) {
  EXPECT_THAT(lines_of(run("devices --devices 3 --threads 2").out),
              ::testing::ElementsAre(HasSubstr("cpu:0"), HasSubstr("2 threads"), HasSubstr("cpu:2")));
  EXPECT_THAT(run("--help").out, HasSubstr("generate"));
}

TEST_F(Command, TrainsEvaluatesAndPredictsImages) {
  for (const std::string model : {"linear", "mlp", "cnn"}) {
    const Outcome trained = run("train " + model + " --data images --batch 20 --epochs 5 --out " + model);
    EXPECT_THAT(trained.out, HasSubstr("val_accuracy: 1\n"));
    const Json summary = Json::parse(read_file(folder / model / "summary.json"));
    EXPECT_EQ(summary.at("steps"), 50);
    EXPECT_EQ(summary.at("examples"), 1000);

    const Json scored = Json::parse(run("eval " + model + " --data images --json --devices 3").out);
    EXPECT_EQ(scored.at("examples"), kTestImages);
    EXPECT_NEAR(scored.at("loss"), summary.at("val_loss"), 1e-5);

    const Words rows = lines_of(run("predict " + model + " --data images/t10k-images-idx3-ubyte").out);
    ASSERT_EQ(rows.size(), kTestImages + 1);
    EXPECT_EQ(rows[0], "prediction,probability");
    for (std::uint32_t i = 0; i < kTestImages; ++i) EXPECT_EQ(std::stoul(rows[i + 1]), i % kClasses);
  }
}

TEST_F(Command, TrainsOnTextAndContinuesIt) {
  for (const std::string model : {"gpt", "lstm"}) {
    run("train " + model + " --data text.txt --layers 1 --width 32 --context 8 --steps 200 --lr 0.01 --out " +
        model);
    EXPECT_EQ(run("generate " + model + " --prompt swi --length 16 --temperature 0").out,
              "swims über\na shoal \n");
    const std::string sample = "generate " + model + " --length 40 --temperature 5 --seed ";
    EXPECT_EQ(run(sample + "1").out, run(sample + "1").out);
    EXPECT_NE(run(sample + "1").out, run(sample + "2").out);
    EXPECT_THAT(run("eval " + model + " --data text.txt").out, HasSubstr("characters: 114\n"));
    EXPECT_THAT(run("eval " + model + " --data text.txt --whole").out, HasSubstr("characters: 1139\n"));
  }
}

TEST_F(Command, ConfigRepeatsARunAndFlagsWin) {
  run(kSmallMlp + std::string("--epochs 1 --lr 0.003 --dropout 0.1 --seed 7 --shards 3 --out first"));
  run("train --config first/config.toml --out again --devices 1");
  EXPECT_TRUE(same_file("model.safetensors", "first", "again"));
  EXPECT_TRUE(same_file("config.toml", "first", "again"));
  EXPECT_THAT(run("train mlp --config first/config.toml --steps 2 --out short").out, HasSubstr("steps: 2\n"));

  write_file(folder / "recipes/own.toml", "model = 'linear'\ndata = '../images'\nsteps = 3\nlog_every = 2\n");
  run("train --config recipes/own.toml --out own");
  EXPECT_EQ(lines_of(read_file(folder / "own/metrics.jsonl")).size(), 2);
}

TEST_F(Command, ResumeMayRaiseTheSteps) {
  const std::string constant_rate = kSmallMlp + std::string("--final-lr-fraction 1 ");
  run(constant_rate + "--steps 20 --out whole");
  run(constant_rate + "--steps 9 --out parts --resume");
  run("train --out parts --resume --steps 20");
  EXPECT_TRUE(same_file("model.safetensors", "whole", "parts"));
  EXPECT_TRUE(same_file("metrics.jsonl", "whole", "parts"));
}

TEST_F(Command, InitStartsFromTheWeightsAndVocabularyOfAnotherRun) {
  run(kSmallGpt + std::string("--steps 5 --out base"));
  write_file(folder / "fewer.txt", std::string(100, 's'));
  run("train gpt --init base --data fewer.txt --lr 0 --steps 2 --out tuned");
  const auto weights = [&](const char* name) { return load_weights(folder / name / "model.safetensors"); };
  EXPECT_EQ(data::digest_of(tree_leaves(weights("tuned").arrays)),
            data::digest_of(tree_leaves(weights("base").arrays)));
  EXPECT_EQ(weights("tuned").metadata.at("vocabulary"), weights("base").metadata.at("vocabulary"));
  fs::remove_all(folder / "base");
  EXPECT_THAT(run("train --out tuned --resume --steps 4").out, HasSubstr("steps: 4\n"));
}

TEST_F(Command, BenchReportsItsFigures) {
  for (const std::string workload : {"linreg", "mlp", "gpt-tiny"}) {
    const Json figures = Json::parse(run("bench " + workload + " --devices 2 --seconds 0 --json").out);
    EXPECT_EQ(figures.at("workload"), workload);
    for (const char* name : {"step_ms", "first_step_s", "peak_rss_mib"})
      EXPECT_GT(figures.at(name), 0) << name;
  }
}

TEST_F(Command, BadInputGetsStatusTwoAndLosesNothing) {
  run(kSmallMlp + std::string("--steps 4 --out mlp"));
  run(kSmallGpt + std::string("--steps 1 --out gpt"));
  write_images("other/train", 201);
  write_images("large/train", 20, 2 * kSide);
  write_images("cut/train", 20);
  fs::resize_file(folder / "cut/train-images-idx3-ubyte", 100);
  fs::copy(folder / "images", folder / "stray");
  write_file(folder / "stray/t10k-labels-idx1-ubyte", idx_file({kTestImages}, std::string(kTestImages, 9)));
  write_file(folder / "empty.txt", "");
  write_file(folder / "typo.toml", "bacth = 3\n");
  write_file(folder / "broken.toml", "batch = 3\nmodel = mlp\n");
  write_file(folder / "wrong.toml", "batch = 'many'\n");
  const auto before = snapshot(folder.path());

  const std::string fresh = "train mlp --data images --out new ";
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "Usage"},
      {"trian", "trian"},
      {"train mlp --data images", "--out"},
      {"train mlp --data images --out new --epoch 3", "\"--epoch\" is not expected"},
      {"train --out new --resume", "no run to resume"},
      {"train gpt --data images --out new", "learns from text"},
      {"eval mlp/checkpoints/step-000000004.safetensors --data images", "run folder"},
      {"train --data images --out new", "MODEL is missing"},
      {"train mlp --out new", "--data is missing"},
      {"train lenet --data images --out new", "gpt-tiny"},
      {fresh + "--batch 0", "--batch"},
      {fresh + "--batch 1.5", "whole number"},
      {fresh + "--seed -1", "--seed"},
      {fresh + "--lr nan", "--lr"},
      {fresh + "--steps 99999999999999999999", "out of range"},
      {fresh + "--steps 1 --epochs 1", "Keep one"},
      {fresh + "--heads 2", "heads"},
      {fresh + "--devices 0", "--devices"},
      {fresh + "--devices gpu:0", "hides every card. Unset it, or choose from cpu:0"},
      {fresh + "--devices cpu:0,cpu:0", "twice"},
      {fresh + "--config typo.toml", "bacth"},
      {fresh + "--config broken.toml", "broken.toml:2"},
      {fresh + "--config wrong.toml", "wrong.toml: batch"},
      {fresh + "--init gpt", "holds a gpt"},
      {fresh + "--init mlp --hidden 8", "hidden 16"},
      {"train mlp --data absent --out new", "absent: No such file"},
      {"train mlp --data text.txt --out new", "not a folder"},
      {"train mlp --data cut --out new", "truncated"},
      {"train mlp --data stray --out new", "label 9"},
      {"train gpt --data empty.txt --out new", "empty"},
      {"train mlp --data images --out text.txt", "is a file"},
      {"train mlp --data images --out mlp", "--resume"},
      {"train cnn --data images --out mlp --resume", "model is cnn"},
      {"train mlp --hidden 8 --out mlp --resume", "hidden is 16"},
      {"train mlp --data other --out mlp --resume", "its data is"},
      {"train mlp --batch 8 --out mlp --resume", "batch is 32"},
      {"eval absent --data images", "absent"},
      {"eval images --data images", "model.safetensors"},
      {"eval mlp --data large", "[16, 16, 1]"},
      {"eval mlp --data stray", "label 9"},
      {"predict mlp --data text.txt", "not an IDX file"},
      {"predict gpt --data text.txt", "generate"},
      {"generate mlp --prompt a", "predict"},
      {"generate gpt --prompt z", "U+007A"},
      {"bench lenet", "linreg"},
      {"bench linreg --devices 3", "evenly"},
  };
  for (const auto& [line, fragment] : cases) {
    const Outcome outcome = attempt(line);
    EXPECT_EQ(outcome.status, 2) << line;
    EXPECT_THAT(outcome.err, HasSubstr(fragment)) << line;
    EXPECT_EQ(outcome.out, "") << line;
    EXPECT_TRUE(snapshot(folder.path()) == before) << line;
  }
}

}  // namespace
}  // namespace shoal::test
