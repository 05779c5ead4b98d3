#include <map>
#include <string>

#include <gmock/gmock.h>
#include <nlohmann/json.hpp>

#include "shoal/core.h"

namespace shoal::test {
namespace {

using ::testing::ContainsRegex;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;

/// The scope and the name of each event, by the name of its track.
std::map<std::string, std::vector<std::string>> events_by_track(const Profiler& profiler) {
  const nlohmann::json trace = nlohmann::json::parse(profiler.chrome_trace());
  std::map<int, std::string> names;
  std::map<std::string, std::vector<std::string>> events;
  for (const nlohmann::json& event : trace.at("traceEvents")) {
    if (event.at("name") == "thread_name") names[event.at("tid")] = event.at("args").at("name");
    if (event.at("ph") != "X") continue;
    events[names.at(event.at("tid"))].push_back(event.at("args").value("scope", "") +
                                                event.value("name", ""));
  }
  return events;
}

TEST(Profiler, HasATrackForEachDeviceAndOneForCommunication) {
  const auto step = pmap(
      [](const Array& x) {
        const NamedScope scope("\"quoted\"\n");
        return psum(matmul(x, x), "i");
      },
      {.axis_name = "i"});
  const Array x = ones({2, 8, 8});
  const Profiler profiler;
  step(x);
  auto events = events_by_track(profiler);
  EXPECT_EQ(events.size(), 3);
  EXPECT_THAT(events["cpu:0"], ElementsAre("\"quoted\"\nmatmul", "\"quoted\"\npsum"));
  EXPECT_EQ(events["cpu:1"], events["cpu:0"]);
  EXPECT_THAT(events["communication"], ElementsAre("\"quoted\"\npsum"));
  EXPECT_THAT(profiler.summary(), ContainsRegex("% +[0-9.]+ +2 +[0-9.]+ +[0-9.]+ +[0-9.]+ +[0-9.]+  matmul"));
  EXPECT_THAT(profiler.summary(), ContainsRegex("% +[0-9.]+ +2 +[0-9.]+ +[0-9.]+ +[0-9.]+  psum"));
}

TEST(Profiler, CountsTheStepsOfALoopAndNotTheLoop) {
  const auto total = jit([](const Array& xs) {
    return scan([](const Array& sum, const Array& x) { return std::pair{sum + x, Array()}; }, zeros({}), xs)
        .first;
  });
  const Array xs = ones({5});
  const Profiler profiler;
  total(xs);
  EXPECT_THAT(profiler.summary(), ContainsRegex("100.0% +[0-9.]+ +5 .*add"));
  EXPECT_THAT(profiler.summary(), Not(HasSubstr("scan")));
  EXPECT_EQ(events_by_track(profiler)["cpu:0"].back(), "scan");
}

TEST(Profiler, RefusesASecondOneUntilTheFirstEnds) {
  {
    const Profiler first;
    EXPECT_THROW(Profiler(), InvalidArgument);
  }
  EXPECT_TRUE(events_by_track(Profiler()).empty());
}

}  // namespace
}  // namespace shoal::test
