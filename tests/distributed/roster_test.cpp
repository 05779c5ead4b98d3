#include "cluster/roster.h"

#include <gmock/gmock.h>

namespace shoal::test {
namespace {

using detail::Roster;

/// A roster with all that it has sent.
struct Recorded final : Roster::Outbox {
  explicit Recorded(int workers) : roster(*this, Roster::Options{.workers = workers}), size(workers) {}

  void send(Roster::Id to, const wire::Notice& notice) override {
    bytes += notice.ByteSizeLong();
    ++notices;
    last[to] = notice;
  }
  void close(Roster::Id /*id*/) override {}
  [[nodiscard]] bool is_own(const wire::Hello& hello) const override { return hello.standby_port() == 7000; }

  /// With a `host`, the worker is a standby there. That of rank 0 is the coordinator.
  void greet(int id, int rank, const std::string& version = detail::job_version(),
             const std::string& host = "") {
    wire::Report report;
    wire::Hello& hello = *report.mutable_hello();
    hello.set_version(version);
    hello.set_workers(size);
    hello.set_timeout_seconds(30);
    hello.mutable_worker()->set_rank(rank);
    hello.set_host(host);
    hello.set_standby_port(host.empty() ? 0 : 7000 + rank);
    roster.open(id);
    roster.hear(id, report);
  }

  /// The first `count` form a group, and connect.
  void regroup(int count) {
    wire::Report report;
    report.mutable_ready()->set_generation(generation);
    for (int id = 0; id < count; ++id) roster.hear(id, report);
    report.mutable_address()->set_generation(++generation);
    report.mutable_address()->set_address(std::string(128, 'a'));
    for (int id = 0; id < count; ++id) roster.hear(id, report);
    ASSERT_TRUE(last[count - 1].has_address());
  }

  Roster roster;
  int size;
  std::uint64_t generation = 0;
  std::size_t notices = 0, bytes = 0;
  std::map<Roster::Id, wire::Notice> last;
};

TEST(Roster, SendsAsMuchPerWorkerToAThousandAsToThirtyTwo) {
  const auto per_worker = [](int workers) {
    Recorded job(workers);
    for (int id = 0; id < workers; ++id) job.greet(id, id);
    job.regroup(workers);
    job.roster.lose(workers - 1);
    job.regroup(workers - 1);
    for (int id = 0; id < workers; ++id) job.roster.lose(id);
    return std::pair{static_cast<double>(job.notices) / workers, static_cast<double>(job.bytes) / workers};
  };
  const auto [notices, bytes] = per_worker(32);
  EXPECT_NEAR(per_worker(1000).first, notices, notices / 10);
  EXPECT_NEAR(per_worker(1000).second, bytes, bytes / 10);
}

TEST(Roster, FormsNoGroupWhileTheLostCouldBeAMajorityElsewhere) {
  wire::Report ready;
  ready.mutable_ready()->set_generation(1);
  wire::Report heartbeat;
  heartbeat.mutable_heartbeat();
  // Ranks 1 and 2 have hosts of their own, and their connections break. Rank 3 comes late to the host of
  // rank 2.
  for (const bool host_is_heard : {false, true}) {
    Recorded job(3);
    for (int id = 0; id < 3; ++id) job.greet(id, id, detail::job_version(), "10.0.0." + std::to_string(id));
    job.regroup(3);
    job.greet(3, 3, detail::job_version(), "10.0.0.2");
    for (const int id : {1, 2}) job.roster.lose(id);
    job.roster.hear(0, ready);
    EXPECT_FALSE(job.last[0].has_group());
    for (int tick = 0; tick < 30; ++tick) {
      job.roster.tick(0.1);
      if (host_is_heard) job.roster.hear(3, heartbeat);
    }
    EXPECT_EQ(job.last[0].has_group(), host_is_heard);
    EXPECT_EQ(job.roster.has_resigned(), !host_is_heard);
  }
}

TEST(Roster, NamesAnotherVersionAndARepeatedRankToAll) {
  Recorded versions(2);
  versions.greet(0, 0);
  versions.greet(1, 1, "9.9");
  Recorded ranks(2);
  ranks.greet(0, 1);
  ranks.greet(1, 1);
  for (const int id : {0, 1}) {
    EXPECT_THAT(versions.last[id].ended().reason(), ::testing::HasSubstr("rank 1 runs Shoal 9.9"));
    EXPECT_THAT(ranks.last[id].ended().reason(), ::testing::HasSubstr("two workers have rank 1"));
  }
}

}  // namespace
}  // namespace shoal::test
