#include "shoal/random.h"

#include <cmath>

#include <gtest/gtest.h>

#include "reference/recording.h"
#include "shoal/core.h"
#include "support/checks.h"

namespace shoal::test {
namespace {

Array call(const std::string& function, const Array& key, const Json& arguments) {
  const Shape shape = arguments.value("shape", Shape{});
  if (function == "threefry_2x32")
    return random::threefry_2x32(key, recorded_array(arguments["count"], "uint32"));
  if (function == "split") return random::split(key, arguments["num"]);
  if (function == "fold_in") return random::fold_in(key, arguments["data"].get<std::int64_t>());
  if (function == "bits") return random::bits(key, shape);
  if (function == "normal") return random::normal(key, shape);
  if (function == "bernoulli") return random::bernoulli(key, arguments["p"].get<double>(), shape);
  if (function == "randint") return random::randint(key, shape, arguments["minval"], arguments["maxval"]);
  if (function == "permutation") return random::permutation(key, arguments["x"]);
  EXPECT_EQ(function, "uniform");
  return random::uniform(key, shape, arguments.value("minval", 0.0), arguments.value("maxval", 1.0));
}

std::string result_dtype(const std::string& function) {
  if (function == "uniform" || function == "normal") return "float32";
  if (function == "randint" || function == "permutation") return "int32";
  return function == "bernoulli" ? "bool" : "uint32";
}

void replay_seed(const Json& recorded) {
  const auto seed = static_cast<std::uint64_t>(recorded["args"]["seed"].get<std::int64_t>());
  // JAX drops the high half of a seed, and Shoal keeps it.
  const Array high = array<std::uint32_t>({static_cast<std::uint32_t>(seed >> 32), 0});
  EXPECT_TRUE(same_bits(random::key(seed), recorded_array(recorded["result"], "uint32") | high));
}

void replay_draw(const Json& recorded) {
  const std::string function = recorded["fn"];
  const Json& arguments = recorded["args"];
  const Array key = recorded_array(recorded["key"], "uint32");
  const auto draw = [&](const Array& from) { return call(function, from, arguments); };
  if (arguments.value("minval", 0.0) > arguments.value("maxval", 1.0)) {
    EXPECT_TRUE(throws([&] { draw(key); }, {function, "minval"}));
    return;
  }

  const Array drawn = draw(key);
  const Array compared =
      recorded.contains("tail")
          ? slice_in_dim(reshape(drawn, {-1}), -recorded["tail"].get<std::int64_t>(), drawn.size())
          : drawn;
  const Array expected = recorded_array(recorded["result"], result_dtype(function));
  if (function == "normal") {
    EXPECT_EQ(compared.dtype(), DType::f32);
    EXPECT_TRUE(all_close(compared / expected, ones_like(expected), 1e-6));
  } else {
    EXPECT_TRUE(same_bits(compared, expected));
  }

  EXPECT_TRUE(same_bits(jit(draw)(key), drawn));
  const Array other = random::key(7);
  EXPECT_TRUE(same_bits(vmap(draw)(stack({other, key})), stack({draw(other), drawn})));
}

TEST(Random, ReplaysJax) {
  const Json cases = recorded_cases("random");
  ASSERT_EQ(cases.size(), 133);
  for (const Json& recorded : cases) {
    SCOPED_TRACE(recorded.dump());
    EXPECT_NO_THROW(recorded["fn"] == "PRNGKey" ? replay_seed(recorded) : replay_draw(recorded));
  }
}

TEST(Random, CategoricalFollowsTheSoftmax) {
  constexpr std::int64_t kDraws = 20000;
  const Array probabilities = array({0.1F, 0.0F, 0.6F, 0.3F});
  const Array drawn = random::categorical(random::key(1), broadcast_to(log(probabilities) + 5, {kDraws, 4}));
  ASSERT_EQ(drawn.dtype(), DType::i32);
  const Array frequencies = mean(one_hot(drawn, 4), 0);
  EXPECT_TRUE(all_close(frequencies, probabilities, 2 / std::sqrt(kDraws)));  // Four standard deviations.
  EXPECT_EQ(frequencies[1].item<float>(), 0);
}

}  // namespace
}  // namespace shoal::test
