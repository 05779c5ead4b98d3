// Groups whose processes are threads here, over real sockets on loopback.

#include <array>
#include <bit>
#include <csignal>
#include <cstring>
#include <future>
#include <numeric>
#include <random>
#include <set>
#include <thread>

#include <sys/socket.h>

#include "base/descriptor.h"
#include "comm/linked_group.h"
#include "comm/reduce.h"
#include "shoal/processes.h"
#include "support/checks.h"

namespace shoal::test {
namespace {

using namespace detail;
using namespace std::chrono_literals;

class Groups {
 public:
  /// `meanwhile` is called for each member once it listens. `hosts` numbers the members' addresses on
  /// loopback.
  explicit Groups(int size, const std::function<void(const Links&)>& meanwhile = {},
                  const std::vector<int>& hosts = {}) {
    for (int index = 0; index < size; ++index) {
      const std::string host = "127.0.0." + std::to_string(hosts.empty() ? 1 : hosts[index]);
      members_.push_back(std::make_unique<LinkedGroup>(Links::Options{host, index, size, 10 + index, 60s}));
    }
    for (const auto& member : members_) {
      if (meanwhile) meanwhile(member->links());
    }
    each([&](LinkedGroup& group) {
      group.links().connect(members_[parent_in_broadcast(group.index())]->links().address(), {});
    });
  }

  LinkedGroup& operator[](int index) { return *members_[index]; }

  void each(const std::function<void(LinkedGroup&)>& work) {
    std::vector<std::future<void>> running;
    for (const auto& member : members_)
      running.push_back(std::async(std::launch::async, work, std::ref(*member)));
    for (std::future<void>& end : running) end.get();
  }

 private:
  std::vector<std::unique_ptr<LinkedGroup>> members_;
};

class Layouts : public ::testing::TestWithParam<std::vector<int>> {};
INSTANTIATE_TEST_SUITE_P(Hosts, Layouts,
                         ::testing::ValuesIn(std::vector<std::vector<int>>{
                             {1},
                             {1, 2},
                             {1, 1, 1, 1, 1},
                             {1, 1, 2, 2, 3, 3, 4, 4},
                             {1, 1, 1, 2, 3, 3},
                             {1, 2, 1, 3, 3, 3, 3, 3, 4, 5, 6}}));

TEST_P(Layouts, AnyDealOfTermsAndAnyBucketGiveTheSameBits) {
  const std::size_t processes = GetParam().size();
  Groups groups(static_cast<int>(processes), {}, GetParam());
  std::minstd_rand random(7);
  for (int round = 0; round < 12; ++round) {
    const auto terms = static_cast<int>(1 + random() % 13);
    const Types types{{DType::f32, {static_cast<std::int64_t>(random() % (round % 2 == 0 ? 3000 : 200000))}},
                      {DType::f32, {0}},
                      {DType::f32, {3}}};
    std::vector<std::int64_t> starts{0, terms};
    while (starts.size() <= processes) starts.push_back(static_cast<std::int64_t>(random() % (terms + 1)));
    std::ranges::sort(starts);
    std::vector<std::vector<float>> values(terms, std::vector<float>(types[0].size() + 3));
    std::vector<std::vector<const std::byte*>> pointers;
    for (std::vector<float>& term : values) {
      std::ranges::generate(term, [&] { return std::lognormal_distribution<float>(0, 4)(random); });
      const auto* bytes = reinterpret_cast<const std::byte*>(term.data());
      pointers.push_back({bytes, nullptr, bytes + types[0].bytes()});
    }
    std::vector<std::byte> expected(types[0].bytes() + types[2].bytes());
    reduce_pairwise(
        Collective::Kind::all_sum, DType::f32, terms, [&](int term) { return pointers[term][0]; },
        types[0].size() + 3, expected.data());

    const std::size_t bucket = 2000 + random() % 100000;
    groups.each([&](LinkedGroup& group) {
      std::vector<Subtree> own;
      for (std::int64_t term = starts[group.index()]; term < starts[group.index() + 1]; ++term)
        own.push_back({{term, term + 1}, pointers[term]});
      const std::vector<Buffer> sums =
          group.reduce({Collective::Kind::all_sum, types, starts, own, bucket},
                       [](std::size_t /*first*/, bool wait) { return wait; }, {});
      const std::span<const std::byte> want(expected);
      EXPECT_TRUE(
          std::ranges::equal(want.first(types[0].bytes()), std::span(sums[0].get(), types[0].bytes())))
          << round;
      EXPECT_TRUE(std::ranges::equal(want.last(types[2].bytes()), std::span(sums[2].get(), types[2].bytes())))
          << round;
    });
  }
}

TEST_P(Layouts, AMeetingGivesEveryNoteToAll) {
  Groups groups(static_cast<int>(GetParam().size()), {}, GetParam());
  groups.each([](LinkedGroup& group) {
    group.piggyback("a vote", {-1.0 * group.index()});
    const std::vector<Note> notes = group.meet("barrier", {1.0 * group.index()}, {});
    for (int index = 0; index < group.size(); ++index) {
      EXPECT_EQ(notes[index][0], index);
      EXPECT_EQ(group.piggybacked({})[index][0], -index);
    }
  });
}

TEST(ExchangePlan, PartnersGrowWithTheLogarithmAndHostsAddUpFirst) {
  for (const auto& [hosts, each] : {std::pair{16, 8}, {32, 8}, {128, 1}, {13, 3}}) {
    std::vector<int> layout;
    for (int host = 0; host < hosts; ++host) layout.insert(layout.end(), each, host);
    for (int self = 0; self < std::ssize(layout); ++self) {
      std::set<int> partners;
      double leaves_host = 0;
      for (const ExchangeLevel& level : plan_exchange(layout, self).halving) {
        for (const ExchangeLevel::Edge& edge : level.sends) {
          partners.insert(edge.peer);
          if (layout[edge.peer] != layout[self]) leaves_host += edge.share.end - edge.share.begin;
        }
      }
      EXPECT_LE(partners.size(), 2 * std::bit_width(layout.size())) << hosts << " " << self;
      EXPECT_LE(leaves_host * each, 1.25) << hosts << " " << self;
    }
  }
}

TEST(Links, TheLastOperandGoesOutBeforeTheFirstIsWritten) {
  Groups groups(2);
  const Types types(2, {DType::f32, {1 << 16}});
  const std::vector<std::byte> zeros(types[0].bytes());
  const std::vector<const std::byte*> operands(2, zeros.data());
  const std::vector<std::int64_t> starts{0, 1, 2};
  const std::int64_t before = traffic_counters().bytes_sent;
  groups.each([&](LinkedGroup& group) {
    const Subtree own{{group.index(), group.index() + 1}, operands};
    const auto ready = [&](std::size_t first, bool wait) {
      if (first == 0 && wait) {
        // Each sends two halves. The counter is the process's, and the other thread may count its own later.
        const auto sent = [&] { return traffic_counters().bytes_sent - before; };
        const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(20);
        while (sent() < 2 * std::ssize(zeros) && std::chrono::steady_clock::now() < deadline)
          std::this_thread::yield();
        EXPECT_GE(sent(), 2 * std::ssize(zeros));
      }
      return first == 1 || wait;
    };
    group.reduce({Collective::Kind::all_sum, types, starts, {&own, 1}, zeros.size()}, ready, {});
  });
}

/// A connection to the port at the front of a member's address.
Descriptor connection_to(const Links& links) {
  sockaddr_storage port{};
  std::memcpy(&port, links.address().data(), sizeof port);
  Descriptor socket(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const bool connected = ::connect(socket.get(), reinterpret_cast<const sockaddr*>(&port), sizeof port) == 0;
  return connected ? std::move(socket) : Descriptor();
}

TEST(Links, StrayConnectionsHaveNoEffect) {
  // The last has the form of a request from index 2, without the key.
  const std::vector<std::string> payloads{"", "abc", "GET / HTTP/1.1\r\nHost: x\r\n\r\n",
                                          std::string(64, '\xff'),
                                          std::string(16, 0) + std::string{2, 0, 0, 0}};
  std::vector<Descriptor> held;
  Groups groups(4, [&](const Links& links) {
    for (const std::string& payload : payloads) {
      for (const bool stays : {false, true}) {
        Descriptor stray = connection_to(links);
        ASSERT_EQ(::send(stray.get(), payload.data(), payload.size(), MSG_NOSIGNAL), std::ssize(payload));
        if (stays) held.push_back(std::move(stray));
      }
    }
    for (int idle = 0; idle < 90; ++idle) held.push_back(connection_to(links));
  });
  groups.each([](LinkedGroup& group) {
    const std::vector<Note> notes = group.meet("barrier", {1.0 * group.index()}, {10s});
    for (int index = 0; index < group.size(); ++index) EXPECT_EQ(notes[index][0], index);
  });
  char byte = 0;
  for (const Descriptor& stray : held) EXPECT_LE(::recv(stray.get(), &byte, 1, MSG_DONTWAIT), 0);
}

TEST(Links, AllNameADisagreementAndGoOn) {
  Groups groups(3);
  groups.each([](LinkedGroup& group) {
    EXPECT_TRUE(throws([&] { group.meet(group.index() == 2 ? "psum(f32[98])" : "psum(f32[100])", {}, {}); },
                       {"rank 10 is in psum(f32[100])", "rank 12 is in psum(f32[98])"}));
    EXPECT_EQ(group.meet("barrier", {1.0 * group.index()}, {})[2][0], 2);
  });
}

TEST(Links, AWaitTimesOutAndNamesThePeer) {
  Groups groups(2);
  EXPECT_TRUE(
      throws<DeadlineExceeded>([&] { groups[0].meet("barrier", {}, {50ms}); }, {"rank 11", "barrier"}));
  EXPECT_TRUE(throws<WorkerLost>([&] { groups[0].check(); }, {"rank 10 gave up"}));
}

TEST(Links, AWaitCanBeCancelled) {
  Groups groups(2);
  const WaitLimit limit;
  const std::jthread canceller([&] { limit.cancellation.cancel(); });
  EXPECT_TRUE(throws<Cancelled>([&] { groups[0].meet("barrier", {}, limit); }, {"rank 11"}));
}

TEST(Links, AWriteToABrokenConnectionDoesNotEndTheProcess) {
  std::signal(SIGPIPE, SIG_DFL);
  const Groups groups(2);
  std::array<int, 2> ends{};
  ASSERT_EQ(::socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()), 0);
  const Descriptor own(ends[0]);
  ::close(ends[1]);
  // As Gloo writes: without MSG_NOSIGNAL.
  EXPECT_EQ(::write(own.get(), "x", 1), -1);
}

TEST(Links, AFailureReleasesThoseWhoWait) {
  Groups groups(3);
  groups.each([](LinkedGroup& group) {
    if (group.index() == 1) return group.abandon("out of memory.");
    group.links().explain("rank 11 failed");
    EXPECT_TRUE(throws<WorkerLost>([&] { group.meet("barrier", {}, {}); }, {"rank 11 failed"}));
  });
}

}  // namespace
}  // namespace shoal::test
