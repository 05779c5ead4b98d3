// Placing devices on hosts that hwloc makes up, and waking their threads.

#include "base/topology.h"

#include <atomic>
#include <deque>
#include <latch>
#include <set>
#include <thread>

#include <gmock/gmock.h>
#include <sched.h>

#include "base/profile.h"
#include "base/task_clock.h"
#include "base/team.h"
#include "base/worker.h"
#include "shoal/profile.h"
#include "support/checks.h"

namespace shoal::detail {
namespace {

using ::testing::ElementsAre;

std::set<int> nodes_of(const std::vector<Topology::Core>& cores) {
  std::set<int> nodes;
  for (const Topology::Core& core : cores) nodes.insert(core.node);
  return nodes;
}

TEST(Topology, CountsTheThreadsOfACoreOnce) {
  // As Linux numbers them, a core's second thread comes after the first threads of all cores.
  const Topology host("pack:1 l2:4(size=2097152) core:1 pu:2(indexes=0,4,1,5,2,6,3,7)");
  ASSERT_EQ(host.cores().size(), 4);
  EXPECT_THAT(host.cores()[1].cpus, ElementsAre(1, 5));
  EXPECT_FALSE(host.has_several_nodes());
  EXPECT_EQ(host.l2_bytes_per_core(), 2 << 20);
  EXPECT_EQ(Topology("l2:2(size=2097152) core:4 pu:1").l2_bytes_per_core(), 512 << 10);
}

TEST(Topology, KeepsEachDeviceAndTheHelpersOfAShardOnOneNode) {
  const Topology host("pack:2 numa:2 l3:3 core:16 pu:2");
  ASSERT_EQ(host.cores().size(), 192);
  EXPECT_TRUE(host.has_several_nodes());
  for (const int threads : {1, 6, 48}) {
    const auto devices = host.place(192 / threads, threads);
    std::set<int> cpus;
    for (std::size_t index = 0; index < devices.size(); ++index) {
      EXPECT_EQ(std::ssize(devices[index]), threads);
      // With four shards, the devices 1, 5, 9 and so on work on the second.
      EXPECT_THAT(nodes_of(devices[index]), ElementsAre(index % 4));
      for (const Topology::Core& core : devices[index]) cpus.insert(core.cpus.begin(), core.cpus.end());
    }
    EXPECT_EQ(cpus.size(), 384);
  }
}

TEST(Topology, LetsADeviceSpanNodesOnlyIfNoneHasRoom) {
  const Topology host("numa:2 core:6 pu:1");
  const auto devices = host.place(3, 4);
  EXPECT_THAT(nodes_of(devices[0]), ElementsAre(0));
  EXPECT_THAT(nodes_of(devices[1]), ElementsAre(1));
  EXPECT_THAT(nodes_of(devices[2]), ElementsAre(0, 1));
  EXPECT_TRUE(test::throws([&] { return host.place(13, 1); }, {"12 cores"}));
}

TEST(Worker, RunsOnTheCoreThatItIsPinnedTo) {
  const CpuSet& cpus = Topology::of_this_process().cores().back().cpus;
  Worker worker("pinned", cpus);
  CpuSet allowed;
  run_together(std::array{&worker}, {}, [&](int number) {
    cpu_set_t mask{};
    sched_getaffinity(0, sizeof mask, &mask);
    for (int cpu = 0; number == 1 && cpu < CPU_SETSIZE; ++cpu) {
      if (CPU_ISSET(cpu, &mask)) allowed.push_back(cpu);
    }
  });
  EXPECT_EQ(allowed, cpus);
}

TEST(TaskClock, TakesAllTasksAsWorkAndTheLongestAsTheSpan) {
  using Clock = TaskClock::Clock;
  const TaskClock clock(false);
  std::vector<Seconds> durations;
  Team().parallel_for(10, [&](std::int64_t /*task*/) {
    const Clock::time_point start = Clock::now();
    while (Clock::now() - start < std::chrono::microseconds(200)) {
    }
    durations.emplace_back(Clock::now() - start);
  });
  const TaskTimes times = clock.until(Clock::now());
  std::ranges::sort(durations);
  EXPECT_GE(times.span(), durations.back());
  EXPECT_GE(times.work() - times.span(), 9 * durations.front());
}

TEST(TaskClock, LeavesInterruptionsOutOfTheSpanButNotATaskThatIsAlwaysSlow) {
  const auto run = [](double first, double second, double third) {
    return TaskTimes{Seconds(1), {{Seconds(first), Seconds(second), Seconds(third)}}};
  };
  std::vector runs{run(50, 2, 8), run(2, 50, 8), run(2, 2, 50)};
  EXPECT_EQ(typical_span(runs), Seconds(9));
  runs.push_back({Seconds(1), {{Seconds(20), Seconds(3)}}});
  EXPECT_EQ(typical_span(runs), Seconds(21));
}

TEST(Profile, CountsOneOfSeveralBranchesInTheLongestChain) {
  const Profiler profiler;
  {
    const ProfileBranch ranks(2);
    const ProfileBranch shards(3);
    profile_kernel({.name = "serial"}, "cpu:0", [] { std::this_thread::yield(); });
  }
  EXPECT_THAT(profiler.summary(), ::testing::HasSubstr("Parallelism: 6,"));
}

TEST(Team, WakesEveryHelperOfALargeTeam) {
  constexpr int kHelpers = 37;
  std::deque<Worker> workers;
  std::vector<Worker*> helpers;
  for (int i = 0; i < kHelpers; ++i) helpers.push_back(&workers.emplace_back("helper"));
  // No task ends before all have begun, so each needs a thread of its own.
  std::latch in_loop(kHelpers + 1);
  Team(helpers).parallel_for(kHelpers + 1, [&](std::int64_t /*task*/) { in_loop.arrive_and_wait(); });
  std::latch in_launch(kHelpers + 1);
  std::atomic<int> numbers = 0;
  run_together(helpers, {}, [&](int number) {
    numbers += number;
    in_launch.arrive_and_wait();
  });
  EXPECT_EQ(numbers, kHelpers * (kHelpers + 1) / 2);
}

TEST(Topology, AThreadGetsRidOfAnInheritedPin) {
  const auto allowed = [] {
    cpu_set_t mask{};
    sched_getaffinity(0, sizeof mask, &mask);
    return CPU_COUNT(&mask);
  };
  const int all = allowed();
  std::jthread([&] {
    detail::pin_this_thread({detail::Topology::of_this_process().cores().front().cpus.front()});
    std::jthread([&] {
      EXPECT_EQ(allowed(), 1);
      detail::unpin_this_thread();
      EXPECT_EQ(allowed(), all);
    }).join();
  }).join();
}

}  // namespace
}  // namespace shoal::detail
