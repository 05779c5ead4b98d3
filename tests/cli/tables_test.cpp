// The commands on tables, folders of images and NumPy's files.

#include <csignal>

#include <nlohmann/json.hpp>

#include "cli/fixture.h"

namespace shoal::test {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::StartsWith;

class Tables : public Command {
 protected:
  Tables() { write_file(folder / "fish.csv", kHeader + rows(0, 200)); }

  /// A fish is "=big" if it is longer than 5, which a fifth are. It weighs 100 times its length, and 50 more
  /// at sea.
  static std::string rows(int first, int last) {
    std::string text;
    for (int row = first; row < last; ++row) {
      const double length = row % 5 == 0 ? 7 + row % 13 * 0.1 : 1 + row % 23 * 0.1;
      text += "f" + std::to_string(row) + ',' + std::to_string(length) + (row % 3 == 0 ? ",sea," : ",lake,") +
              std::to_string(100 * length + (row % 3 == 0 ? 50 : 0)) +
              (length > 5 ? ",=big\n" : ",\"small, thin\"\n");
    }
    return text;
  }

  static double figure_in(const Outcome& outcome, const std::string& name) {
    return std::stod(outcome.out.substr(outcome.out.find(name + ": ") + name.size() + 2));
  }

  static constexpr const char* kHeader = "tag,length,water,mass,size\n";
  const std::string train = "train mlp --hidden 16 --lr 0.02 ";
};

TEST_F(Tables, ClassifyThenPredictByNameWithLabelsAsText) {
  const Outcome trained =
      run(train + "--data fish.csv --target Size --id tag --ignore mass --ignore water --epochs 5 --out run");
  EXPECT_THAT(trained.err, AllOf(HasSubstr("Classification of \"size\""), HasSubstr("\"mass\" (--ignore)"),
                                 HasSubstr("\"water\" (--ignore)")));
  EXPECT_EQ(figure_in(trained, "val_accuracy"), 1);
  EXPECT_EQ(figure_in(trained, "val_auc"), 1);
  EXPECT_EQ(Json::parse(run("eval run --data fish.csv --json").out)["examples"], 40);
  EXPECT_EQ(figure_in(run("eval run --data fish.csv --whole"), "baseline_accuracy"), 0.8);

  write_file(folder / "new.csv", "LENGTH;Tag\n7,5;@a\nlong;b\n1,5;c\n");
  const Outcome refused = attempt("predict run --data new.csv");
  EXPECT_EQ(refused.status, 2);
  EXPECT_EQ(refused.out, "");
  EXPECT_THAT(refused.err, HasSubstr("new.csv:3: column \"LENGTH\""));
  EXPECT_THAT(lines_of(run("predict run --data new.csv --skip-bad-rows").out),
              ElementsAre("Tag,prediction,probability,probability_=big,\"probability_small, thin\"",
                          StartsWith("\"'@a\",\"'=big\",0.9"), "b,,,,", StartsWith("c,\"small, thin\",0.9")));
}

TEST_F(Tables, AucCountsTiesAndWrongOrders) {
  run(train + "--data fish.csv --target size --ignore mass,water --epochs 5 --out run");
  // Of the four pairs of a big and a small fish, two are in order, one is tied and one is the wrong way
  // round.
  write_file(folder / "odd.csv", "length,size\n6,=big\n4,=big\n6,\"small, thin\"\n3,\"small, thin\"\n");
  EXPECT_EQ(figure_in(run("eval run --data odd.csv"), "auc"), 2.5 / 4);
}

TEST_F(Tables, RegressInTheUnitsOfTheTargetAndAcceptNewCategories) {
  write_file(folder / "other.csv", kHeader + rows(200, 230));
  const Outcome trained =
      run(train + "--data fish.csv --target mass --val-data other.csv --epochs 30 --out run");
  EXPECT_THAT(trained.err, AllOf(HasSubstr("200 rows to train and 30"), HasSubstr("Regression"),
                                 HasSubstr("\"tag\" (an identifier")));
  EXPECT_GT(figure_in(trained, "val_r2"), 0.99);
  EXPECT_LT(figure_in(trained, "val_rmse"), figure_in(trained, "val_baseline_rmse") / 10);
  write_file(folder / "new.csv", "size,water,length\n=big,sea,7.5\n=big,river,7.5\n");
  const Words lines = lines_of(run("predict run --data new.csv").out);
  ASSERT_EQ(lines.size(), 3);
  EXPECT_NEAR(std::stod(lines[1]), 800, 25);
  EXPECT_NEAR(std::stod(lines[2]), 775, 150);
  run("train mlp --init run --data other.csv --epochs 1 --out tuned");
}

TEST_F(Tables, ClassWeightsMoveThePredictions) {
  write_file(folder / "new.csv", "water\nsea\n");
  const std::string command = train + "--data fish.csv --target size --ignore length,mass --epochs 10 ";
  run(command + "--out plain");
  run(command + "--class-weights =big=20 --out weighted");
  EXPECT_THAT(lines_of(run("predict plain --data new.csv").out)[1], StartsWith("\"small"));
  EXPECT_THAT(lines_of(run("predict weighted --data new.csv").out)[1], StartsWith("\"'=big"));
}

TEST_F(Tables, ManyFilesGiveTheBitsOfOneOnAnyDevicesAndThroughAKill) {
  write_file(folder / "parts/a.csv", kHeader + rows(0, 110));
  write_file(folder / "parts/b.csv", kHeader + rows(110, 200));
  const std::string command = train + "--target mass --shards 4 --epochs 150 --patience 40 ";
  run(command + "--data fish.csv --devices 1 --out whole");
  {
    Process process(folder.path(),
                    words(command + "--data parts/*.csv --devices 3 --checkpoint-every 7 --out killed"));
    process.wait_until([&] {
      return fs::exists(folder / "killed/metrics.jsonl") &&
             fs::file_size(folder / "killed/metrics.jsonl") > 2000;
    });
    process.send(SIGKILL);
    process.finish();
  }
  run("train --out killed --resume --devices 2");
  EXPECT_TRUE(same_file("model.safetensors", "whole", "killed"));
  EXPECT_TRUE(same_file("summary.json", "whole", "killed"));
}

TEST_F(Tables, MistakesNameTheirCauseAndLeaveNoRun) {
  write_file(folder / "tiny.csv", "x,y\n1,a\n2,b\n");
  const std::map<std::string, std::string> mistakes{
      {"mlp --data fish.csv",
       "--target is missing. Choose one of the columns of fish.csv: \"tag\", \"length\""},
      {"mlp --data fish.csv --target weight", "no column \"weight\""},
      {"mlp --data fish.csv --target tag", "--task classification"},
      {"mlp --data fish.csv --target size --task regression", "fish.csv:2: column \"size\""},
      {"mlp --data fish.csv --target size --class-weights huge=2", "no class \"huge\""},
      {"mlp --data fish.csv --target size --val-share 20", "between 0 and 1"},
      {"mlp --data fish.csv --target size --encoding klingon", "no encoding"},
      {"mlp --data fish.csv tiny.csv --target size", "put the pattern in quotes"},
      {"mlp --data tiny.csv --target y --val-share 0.001", "too small"},
      {"mlp --data images --ignore x", "--ignore is for tables"},
      {"cnn --data fish.csv --target size", "mlp or linear"}};
  for (const auto& [line, message] : mistakes) {
    const Outcome outcome = attempt("train " + line + " --out new");
    EXPECT_EQ(outcome.status, 2) << line;
    EXPECT_THAT(outcome.err, HasSubstr(message));
  }
  EXPECT_FALSE(fs::exists(folder / "new"));
}

TEST_F(Tables, FoldersOfImagesAndNumpyFilesTrainAndPredict) {
  for (int i = 0; i < 10; ++i) {
    write_file(folder / ("pets/+colour/" + std::to_string(i) + ".jpg"), read_file("input/samples/ramp.jpg"));
    write_file(folder / ("pets/grey/" + std::to_string(i) + ".png"), read_file("input/samples/grey16.png"));
  }
  EXPECT_THAT(run("train cnn --data pets --image-size 8 --epochs 30 --out cnn").err,
              HasSubstr("16 images of 8x8x3 in 2 classes"));
  EXPECT_THAT(run("eval cnn --data pets").out, AllOf(HasSubstr("examples: 4\n"), HasSubstr("accuracy: 1\n")));
  EXPECT_THAT(lines_of(run("predict cnn --data pets/*/3.*").out),
              ElementsAre("file,prediction,probability", StartsWith("pets/+colour/3.jpg,\"'+colour\","),
                          StartsWith("pets/grey/3.png,grey,")));

  write_file(folder / "a.npz", read_file("input/samples/examples.npz"));
  EXPECT_EQ(figure_in(run(train + "--data a.npz --epochs 20 --out arrays"), "val_accuracy"), 1);
  EXPECT_THAT(lines_of(run("predict arrays --data a.npz").out)[2], StartsWith("1,"));
}

}  // namespace
}  // namespace shoal::test
