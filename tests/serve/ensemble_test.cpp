#include <cmath>

#include "serve/members.h"
#include "support/checks.h"

namespace shoal::test {
namespace {

using serve::Combine;
using serve::Ensemble;

Array probabilities(float a) { return Array(std::vector{a, 1 - a}, {1, 2}); }

/// Answers `a` for inputs of 1.
serve::Member believing(float a) { return scaling("believer", {std::log(a), std::log(1 - a)}); }

TEST(Ensemble, MeanAndVoteDisagreeWhereOneMemberIsSure) {
  const std::vector members{believing(0.4F), believing(0.45F), believing(0.95F)};
  const serve::Prediction mean = Ensemble(members)(ones({1, 2, 1}));
  EXPECT_TRUE(all_close(mean.outputs, probabilities(0.6F)));
  ASSERT_EQ(mean.members.size(), 3);
  EXPECT_TRUE(all_close(mean.members[1], probabilities(0.45F)));
  EXPECT_TRUE(all_close(Ensemble(members, {.combine = Combine::vote})(ones({1, 2, 1})).outputs,
                        probabilities(1.0F / 3), 1e-3));
}

TEST(Ensemble, TheMeanBreaksATiedVote) {
  for (const auto& [other, winner] : {std::pair{0.9F, 0}, {0.55F, 1}}) {
    const Ensemble ensemble({believing(0.3F), believing(other)}, {.combine = Combine::vote});
    EXPECT_EQ(argmax(ensemble(ones({1, 2, 1})).outputs).item<int>(), winner);
  }
}

TEST(Ensemble, GivesTheSameBitsOnAnySitesAndForAnyNumberOfRows) {
  const std::vector members{scaling("one", {1, -2}), scaling("two", {0.3F, 4})};
  const Ensemble spread(members);
  const Ensemble together(members, {.sites = serve::sites_of({devices().back()})});
  for (const std::int64_t rows : {1, 8, 3}) {
    const Array inputs = reshape(sin(arange(2 * rows, DType::f32)), {rows, 2, 1});
    EXPECT_TRUE(same_bits(spread(inputs).outputs, together(inputs).outputs));
  }
}

TEST(Ensemble, RefusesByName) {
  const serve::Member first = scaling("first", {1, 1});
  serve::Member odd = scaling("odd", {1, 1});
  odd.signature.labels = {"b", "a"};
  EXPECT_TRUE(throws([&] { Ensemble({first, odd}); }, {R"(odd answers the labels "b", "a")", "first"}));
  odd.signature = {DType::u8, {2, 1}, {"a", "b"}};
  EXPECT_TRUE(throws([&] { Ensemble({first, odd}); }, {"odd takes u8[2, 1]", "first takes f32[2, 1]"}));
  odd.signature = {DType::f32, {2, 1}};
  EXPECT_TRUE(throws([&] { Ensemble({odd}); }, {"odd gives", "one label for each output"}));
  EXPECT_TRUE(throws([&] { Ensemble({odd}, {.combine = Combine::vote}); }, {"odd is a regression"}));
  EXPECT_TRUE(throws([&] { Ensemble({first})(ones({3, 2})); }, {"f32[3, 2]", "rows of f32[2, 1]"}));
  EXPECT_TRUE(throws([&] { Ensemble({first}, {.between_graph = true, .command = "no-such-shoal"}); },
                     {"no-such-shoal"}));
}

}  // namespace
}  // namespace shoal::test
