#include <thread>

#include <gmock/gmock.h>

#include "support/checks.h"
#include "transform/balancer.h"
#include "transform/handover.h"

namespace shoal::test {
namespace {

using namespace detail;
using ::testing::ElementsAre;

std::vector<std::int64_t> deal_for(std::int64_t shards, const std::vector<Pace>& paces) {
  Balancer balancer(static_cast<int>(paces.size()), shards);
  for (int step = 0; step < 10; ++step) balancer.learn(paces);
  return balancer.starts();
}

TEST(Balancer, GivesASlowProcessFewerShards) {
  EXPECT_THAT(deal_for(12, {{1}, {2}}), ElementsAre(0, 8, 12));
  EXPECT_THAT(deal_for(12, {{1000}, {1}, {1}}), ElementsAre(0, 1, 7, 12));
}

TEST(Balancer, StaysEvenWithoutAClearGain) {
  EXPECT_THAT(deal_for(100, {{1}, {1.08}}), ElementsAre(0, 50, 100));
  EXPECT_THAT(deal_for(12, {{1}, {0}}), ElementsAre(0, 6, 12));
  EXPECT_THAT(deal_for(2, {{1}, {9}, {1}}), ElementsAre(0, 1, 2, 2));
}

TEST(Balancer, CountsTheBytesOfMoreSubtrees) {
  EXPECT_THAT(deal_for(8, {{1, 0}, {1.7, 0}}), ElementsAre(0, 5, 8));
  EXPECT_THAT(deal_for(8, {{1, 23}, {1.7, 20}}), ElementsAre(0, 4, 8));
}

TEST(Handover, GivesAnOutputOnceAllLanesHaveItAndThoseAfterIt) {
  const WaitLimit limit;
  Handover handover(2, limit);
  const std::jthread lanes([&] {
    for (const std::size_t lane : {0, 1}) handover.begin(lane, {9, 2, 4});
    handover.advance(0, 9);
    handover.advance(1, 4);
  });
  handover.await_beginning();
  EXPECT_TRUE(handover.is_written(1, true));
  EXPECT_FALSE(handover.is_written(0, false));
  handover.give_up();
  EXPECT_TRUE(throws<Error>([&] { handover.is_written(0, true); }, {"failed"}));
}

}  // namespace
}  // namespace shoal::test
