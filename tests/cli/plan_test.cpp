#include <nlohmann/json.hpp>

#include "cli/fixture.h"

namespace shoal::test {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using Planning = Command;

TEST_F(Planning, ThePlanEndsWithACommandThatRunsWithinItsMemory) {
  const std::string sizes = " --width 128 --layers 4 --context 8 --device-memory 5MiB";
  const std::string last = lines_of(run("plan gpt-tiny --devices 4" + sizes).out).back();
  ASSERT_THAT(last, ::testing::StartsWith("shoal train gpt-tiny --data PATH --out DIR --devices 4 --mesh "));
  EXPECT_THAT(run("train gpt-tiny --data text.txt --steps 2 " + last.substr(last.find("--out"))).err,
              HasSubstr("of its 5.0 MiB"));

  const std::string train = "train gpt-tiny --data text.txt --steps 2 --out run" + sizes;
  const Outcome refused = attempt(train + " --devices 1");
  EXPECT_EQ(refused.status, 2);
  EXPECT_THAT(refused.err, AllOf(HasSubstr("What would fit"), HasSubstr("on 4 devices")));
  EXPECT_THAT(run(train + " --devices 4 --mesh auto").err, HasSubstr("Mesh: "));
  EXPECT_THAT(read_file(folder / "run/config.toml"), ::testing::Not(HasSubstr("auto")));
}

TEST_F(Planning, ItTakesNoMemoryForAHugeModel) {
  const std::string huge =
      "plan gpt2 --width 16384 --heads 128 --layers 2 --mesh data=512,tensor=8 --devices 4096 --hosts 512 "
      "--batch 4096 ";
  const auto layout = nlohmann::json::parse(
      run(huge + "--gflops 400000 --memory-bandwidth 3TB --bandwidth 400Gbit --json").out);
  // Two blocks of 12 squares, and the embedding, in f32 over eight devices.
  EXPECT_NEAR(layout["parameter_bytes"].get<double>() / (4 * (24.0 * 16384 + 50257) * 16384 / 8), 1, 0.02);
  EXPECT_THAT(run(huge).out, HasSubstr("shoal launch -n 1 --nodes 512"));
  const Outcome short_of_memory = attempt(huge + "--device-memory 1GiB");
  EXPECT_EQ(short_of_memory.status, 2);
  EXPECT_THAT(short_of_memory.err, HasSubstr("no layout fits"));
  EXPECT_THAT(attempt("plan mlp --bandwidth 10").err, HasSubstr("such as 10Gbit"));
}

TEST_F(Planning, IdleDevicesAreNotCountedAsWorking) {
  const std::string plan = "plan gpt-tiny --mesh data=256 --batch 8 --gflops 100 --memory-bandwidth 10GB";
  EXPECT_LT(nlohmann::json::parse(run(plan + " --json").out)["scaling"], 2 * 8.0 / 256);
  EXPECT_THAT(run(plan).out, HasSubstr("Try --batch"));
}

}  // namespace
}  // namespace shoal::test
