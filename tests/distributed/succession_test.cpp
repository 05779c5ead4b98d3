// The loss of the coordinator, among workers on one host. network_test.cpp has that of whole hosts.

#include <csignal>
#include <map>

#include "distributed/fixture.h"

namespace shoal::test {
namespace {

/// Workers that no launcher of Shoal's looks after, so that rank 0 is the first coordinator.
class Ranks : public Job {
 protected:
  void start_rank(int rank, int workers) {
    ranks_[rank] =
        start("env SHOAL_RANK=" + std::to_string(rank) + " SHOAL_WORKERS=" + std::to_string(workers) +
              " SHOAL_TIMEOUT=3 SHOAL_COORDINATOR=127.0.0.1:" + port_ + " worker train save=5");
  }

  void start_training(int workers) {
    for (int rank = 0; rank < workers; ++rank) start_rank(rank, workers);
    await_progress(*ranks_[0]);
  }

  /// Waits until the group has that many workers again, and has taken some steps.
  void await_group(int workers, const std::function<void()>& cause) {
    const std::string text = workers == 1 ? "1 worker goes on" : std::to_string(workers) + " workers go on";
    const auto count = [&] {
      std::string logs;
      for (const auto& [rank, process] : ranks_) logs += process->log();
      return std::ranges::count_if(
          lines_of(logs), [&](const std::string& line) { return line.find(text) != std::string::npos; });
    };
    const std::ptrdiff_t before = count();
    cause();
    ranks_.rbegin()->second->wait_until([&] { return count() > before; });
    await_progress(*ranks_.rbegin()->second);
  }

  void expect_the_bits_of_one_process(int workers) {
    stop(*ranks_.rbegin()->second);
    EXPECT_EQ(summary("workers"), workers);
    EXPECT_TRUE(matches_one_process());
  }

  std::map<int, std::unique_ptr<Process>> ranks_;

 private:
  std::string port_ = std::to_string(free_port());
};

TEST_F(Ranks, EachInTurnCanBeKilledOrLeave) {
  start_training(4);
  for (const int rank : {0, 1, 2})
    await_group(3 - rank, [&] { ranks_[rank]->send(rank == 1 ? SIGTERM : SIGKILL); });
  expect_the_bits_of_one_process(1);
}

TEST_F(Ranks, AFrozenCoordinatorWakesToASuccessorAndJoinsIt) {
  start_training(3);
  await_group(2, [&] { ranks_[0]->send(SIGSTOP); });
  await_group(3, [&] { ranks_[0]->send(SIGCONT); });
  expect_the_bits_of_one_process(3);
}

TEST_F(Ranks, RankZeroIsStartedAgainAndFindsTheSuccessor) {
  start_training(3);
  await_group(2, [&] { ranks_[0]->send(SIGKILL); });
  ranks_[0]->finish();
  await_group(3, [&] { start_rank(0, 3); });
  expect_the_bits_of_one_process(3);
}

TEST_F(Ranks, WithoutAMajorityAllExitAndTheResumeIsExact) {
  start_training(2);
  ranks_[0]->send(SIGSTOP);
  const Outcome outcome = ranks_[1]->finish();
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.err, AllOf(HasSubstr("the coordinator at"), HasSubstr("too few hosts are left")));
  ranks_.clear();
  complete("shoal launch -n 2 -- worker train resume=1 steps=" + std::to_string(steps_of() + 3));
  EXPECT_TRUE(matches_one_process());
}

TEST_F(Ranks, AWaitSaysForWhomAndWhy) {
  start_rank(0, 3);
  start_rank(2, 3);
  // Rank 2 may still be starting.
  await_log(*ranks_[0], "SHOAL_WORKERS says");
  EXPECT_THAT(ranks_[0]->log(),
              ::testing::ContainsRegex("for (rank 1|ranks 1, 2|the other workers): [0-2] of 3 are ready"));
}

}  // namespace
}  // namespace shoal::test
