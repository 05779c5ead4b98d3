#include <csignal>

#include "cli/fixture.h"

namespace shoal::test {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::HasSubstr;
using ::testing::Not;

class Reports : public Command {
 protected:
  std::string page(const std::string& arguments) {
    return read_file(folder / lines_of(run("report " + arguments).out).at(0));
  }

  const std::string train = "train mlp --hidden 8 --data images --batch 16 ";
};

TEST_F(Reports, ShowARunWithUsersTextAsText) {
  write_table("fish.csv", 200);
  run("train mlp --hidden 8 --lr 0.05 --data fish.csv --target size --epochs 20 --out <script>");
  const std::string html = page("<script>");
  for (const char* title :
       {"Training loss by step", "Validation accuracy by time", "Throughput", "input, compute and waiting"})
    EXPECT_THAT(html, HasSubstr(title));
  EXPECT_THAT(html, AllOf(HasSubstr("Confusion matrix of &#60;script&#62;"), HasSubstr("&#60;b&#62;big")));
  EXPECT_THAT(html, Not(ContainsRegex("<script|<b>|src=|href=|nan|inf[^a-z]")));
}

TEST_F(Reports, CompareRunsAndSweepsAndPassOverDamage) {
  write_table("fish.csv", 100);
  run("train linear --data fish.csv --target mass --epochs 2 --out all/line");
  run(train + "--steps 4 --out all/hurt");
  write_file(folder / "s.toml",
             "model = \"linear\"\ndata = \"images\"\nsteps = 3\n[space]\nlr = [0.1, 1e38]\n");
  run("sweep s.toml --out all/search");
  write_file(folder / "all/hurt/summary.json", "{\"steps\": ");
  write_file(folder / "all/hurt/fit.json",
             R"({"version": 1, "labels": [], "points": [], "confusion": [[0, 5, 1]]})");
  fs::resize_file(folder / "all/hurt/events.out.tfevents.000001", 130);
  EXPECT_THAT(
      page("all --out pages/all.html"),
      AllOf(HasSubstr("Fit of line"), HasSubstr("Leaderboard of search"), HasSubstr("search, trial 1"),
            HasSubstr("Warning: all/hurt/summary.json"), HasSubstr("Warning: all/hurt/fit.json")));
  const Outcome outcome = attempt("report images");
  EXPECT_EQ(outcome.status, 2);
  EXPECT_THAT(outcome.err, HasSubstr("holds no run"));
}

TEST_F(Reports, ShowWorkersStalenessAndRecoveries) {
  const std::string launch = "-- " SHOAL_COMMAND " " + train + "--shards 2 --devices 1 ";
  run("launch -n 2 --ps 1 " + launch + "--strategy ps-async --steps 30 --out async");
  const auto job = start("launch -n 2 " + launch + "--steps 4000 --out lossy");
  job->wait_until([&] {
    return fs::exists(folder / "lossy/metrics.jsonl") && fs::file_size(folder / "lossy/metrics.jsonl") > 0;
  });
  const std::string before = "Rank 1 is process ";
  ::kill(std::stoi(job->log().substr(job->log().find(before) + before.size())), SIGKILL);
  ASSERT_EQ(job->finish().status, 0);
  EXPECT_THAT(page("async lossy"),
              AllOf(HasSubstr("Staleness of async"), HasSubstr("async</span></td><td>1</td><td><div"),
                    HasSubstr("<td>2 to 1</td><td>recovered")));
}

TEST_F(Reports, EndTheExampleThatComparesStrategies) {
  const Outcome outcome =
      Process(folder.path(), Program{{"env", std::string("SHOAL=") + SHOAL_COMMAND,
                                      std::string(SHOAL_EXAMPLES) + "/compare_strategies.sh", "images",
                                      "five", "--hidden", "8,8"}})
          .finish();
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  const std::string html = read_file(folder / "five/report.html");
  for (const char* cells :
       {"sync</td><td></td>", "local</td>", "ps-sync</td>", "ps-async</td>", "sync</td><td>tensor=2"})
    EXPECT_THAT(html, HasSubstr(std::string("<td>mlp</td><td>") + cells));
}

TEST_F(Reports, FollowARunThroughAResume) {
  run(train + "--steps 6 --checkpoint-every 4 --out run");
  fs::remove(folder / "run/checkpoints/step-000000006.safetensors");
  run("train --resume --steps 9 --out run");
  const std::string html = page("run");
  const std::size_t begin = html.find("<polyline");
  // Steps 5 and 6 were logged twice, and are drawn once.
  EXPECT_EQ(std::ranges::count(html.substr(begin, html.find('>', begin) - begin), ','), 9);
}

}  // namespace
}  // namespace shoal::test
