#pragma once

#include <random>
#include <string>
#include <vector>

#include "shoal/session.h"
#include "shoal/shoal.h"
#include "support/checks.h"

namespace shoal::test {

/// Some results of a seeded graph on `x`, which is [4, 4], and a gradient. Each op is pinned to any of
/// `pins`.
inline Arrays random_graph(unsigned seed, const Array& x, const std::vector<std::string>& pins) {
  const auto values_from = [&](const Array& input) {
    std::minstd_rand ops(seed);
    std::minstd_rand places(seed + 1);
    Arrays values{input};
    for (int step = 0; step < 24; ++step) {
      const DeviceScope scope(pins[places() % pins.size()]);
      const Array a = values[ops() % values.size()];
      const Array b = values[values.size() - 1 - ops() % std::min<std::size_t>(3, values.size())];
      const auto kind = ops() % 6;
      values.push_back(kind == 0   ? a + b
                       : kind == 1 ? tanh(matmul(a, b))
                       : kind == 2 ? transpose(a) * 0.5
                       : kind == 3 ? softmax(a - b)
                       : kind == 4 ? where(a > b, sin(a), b)
                                   : split(concatenate({a, b}, 1), 2)[0] + ones({2, 8}) * 0.25);
      values.back() = reshape(values.back(), {4, 4});
    }
    return values;
  };
  const Arrays values = values_from(x);
  return {values[8], values[16], values[24],
          grad([&](const Array& input) { return sum(square(values_from(input).back())); })(x)};
}

/// Runs such graphs in sessions, and compares them with the same ops run at once.
inline void check_random_graphs(const flow::SessionOptions& options, const std::vector<std::string>& pins,
                                unsigned count) {
  for (unsigned seed = 1; seed <= count; ++seed) {
    const Array x = random::normal(random::key(seed), {4, 4});
    const flow::Graph graph([&] {
      const Array fed = flow::placeholder(DType::f32, {4, 4});
      return std::pair{fed, random_graph(seed, fed, pins)};
    });
    const Arrays results = flow::Session(graph, options).run(graph->second, {{graph->first, x}});
    const Arrays expected = random_graph(seed, x, {""});
    for (std::size_t i = 0; i < expected.size(); ++i)
      EXPECT_TRUE(same_bits(results[i], expected[i])) << seed << ' ' << i;
  }
}

}  // namespace shoal::test
