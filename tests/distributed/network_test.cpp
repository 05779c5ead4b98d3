// Three hosts, as network namespaces on one bridge.

#include <csignal>

#include <unistd.h>

#include "distributed/fixture.h"

namespace shoal::test {
namespace {

class Hosts : public Job {
 protected:
  static constexpr int kHosts = 3;

  void SetUp() override {
    if (start("ip netns add " + name("hub"))->finish().status != 0)
      GTEST_SKIP() << "network namespaces need root";
    made_.push_back(name("hub"));
    ip("hub", "link add bridge0 type bridge");
    ip("hub", "link set bridge0 up");
    for (int index = 0; index < kHosts; ++index) {
      const std::string host = std::to_string(index);
      complete("ip netns add " + made_.emplace_back(name(host)));
      ip("hub", "link add port" + host + " type veth peer name eth0 netns " + name(host));
      ip("hub", "link set port" + host + " master bridge0 up");
      ip(host, "address add " + address(index) + "/24 dev eth0");
      for (const std::string link : {"lo", "eth0"}) ip(host, "link set " + link + " up");
    }
  }

  void TearDown() override {
    launchers_.clear();
    for (const std::string& space : made_) complete("ip netns delete " + space);
  }

  static std::string name(const std::string& host) {
    return "shoal-test-" + std::to_string(::getpid()) + "-" + host;
  }
  static std::string address(int host) { return "10.77.0." + std::to_string(host + 1); }
  void ip(const std::string& host, const std::string& command) const {
    complete("ip -n " + name(host) + " " + command);
  }

  static std::string on(int host) { return "ip netns exec " + name(std::to_string(host)) + " "; }

  static std::string launch_on(int host, const std::string& token = "secret") {
    return on(host) + "env SHOAL_TOKEN=" + token + " shoal launch -n 1 --nodes 3 --timeout 2 --coordinator " +
           address(0) + ":7000 -- worker train out=host" + std::to_string(host);
  }

  /// One after the other, so that each host has the rank of its number.
  void start_training() {
    for (int host = 0; host < kHosts; ++host)
      coordinator_of(*launchers_.emplace_back(start(launch_on(host))));
    await_progress(*launchers_[0], "host0");
  }

  /// Expects that host to fail with `error`, and the others to finish as if nothing had happened.
  void expect_to_lose(int lost, const std::string& error) {
    const Outcome cut_off = launchers_[lost]->finish();
    EXPECT_EQ(cut_off.status, 1);
    EXPECT_THAT(cut_off.err, HasSubstr(error));
    const int first = lost == 0 ? 1 : 0;
    const int second = kHosts - lost - first;
    await_log(*launchers_[first], "2 workers go on");
    await_progress(*launchers_[first], folder_of(first));
    stop(*launchers_[first]);
    EXPECT_EQ(launchers_[second]->finish().status, 0);
    EXPECT_TRUE(matches_one_process("", folder_of(first)));
    EXPECT_TRUE(same_file("model.safetensors", folder_of(first), folder_of(second)));
    EXPECT_FALSE(std::filesystem::exists(folder / folder_of(lost) / "model.safetensors"));
  }

  static std::string folder_of(int host) { return "host" + std::to_string(host); }

  std::vector<std::unique_ptr<Process>> launchers_;

 private:
  std::vector<std::string> made_;
};

TEST_F(Hosts, AnAddressOffLoopbackNeedsAToken) {
  EXPECT_THAT(complete(launch_on(0, ""), 2).err, HasSubstr("needs a token"));
}

TEST_F(Hosts, AHostThatIsCutOffStopsAndTheOthersGoOn) {
  start_training();
  ip("hub", "link set port2 nomaster");
  expect_to_lose(2, "has not answered");
}

TEST_F(Hosts, TheCoordinatorsHostIsCutOffAndDoesNotGoOnAlone) {
  start_training();
  ip("hub", "link set port0 nomaster");
  expect_to_lose(0, "lost touch with most hosts");
  EXPECT_THAT(launchers_[1]->log(), HasSubstr("The coordinator is now at " + address(1)));
}

TEST_F(Hosts, EachInTurnIsKilledAndStartedAgain) {
  start_training();
  for (int host = 0; host < kHosts; ++host) {
    const int other = (host + 1) % kHosts;
    const pid_t worker = processes_of(*launchers_[host], host).back();
    launchers_[host]->send(SIGKILL);
    launchers_[host]->finish();
    await([&] { return is_gone(worker); });
    await_progress(*launchers_[other], folder_of(other));
    launchers_[host] = start(launch_on(host));
    await_log(*launchers_[host], "3 workers go on");
  }
  stop(*launchers_[0]);
  for (const int host : {1, 2}) EXPECT_EQ(launchers_[host]->finish().status, 0);
  EXPECT_TRUE(matches_one_process("", "host0", /*metrics=*/false));
}

TEST_F(Hosts, RankZeroIsReachedThoughItsOwnNameStandsForLoopback) {
  std::vector<std::unique_ptr<Process>> ranks;
  for (int host = 0; host < kHosts; ++host) {
    // `ip netns exec` gives the command mounts of its own.
    const std::string hosts = write_file(folder / ("hosts" + std::to_string(host)),
                                         (host == 0 ? "127.0.1.1" : address(0)) + " first\n");
    ranks.push_back(
        start(on(host) + "env SHOAL_TOKEN=secret MASTER_ADDR=first MASTER_PORT=7000 WORLD_SIZE=3 RANK=" +
                  std::to_string(host) + " sh -c",
              {R"(mount --bind "$0" /etc/hosts && exec "$1" train steps=10)", hosts, TEST_WORKER}));
  }
  for (const auto& rank : ranks) {
    const Outcome outcome = rank->finish();
    EXPECT_EQ(outcome.status, 0) << outcome.err;
  }
  EXPECT_EQ(summary("workers"), 3);
  EXPECT_TRUE(matches_one_process());
}

TEST_F(Hosts, OfTwoThatCannotReachEachOtherOneGoes) {
  start_training();
  // Isolated ports talk to all but each other.
  for (const std::string port : {"port1", "port2"})
    ip("hub", "link set " + port + " type bridge_slave isolated on");
  expect_to_lose(2, "cannot connect");
}

}  // namespace
}  // namespace shoal::test
