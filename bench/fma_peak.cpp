// fma_peak THREADS: prints as JSON the f32 rate of that many threads that do nothing but multiply and add.

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <utility>
#include <vector>

#include <fmt/core.h>

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "bench/fma_peak.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace shoal::bench::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

// Enough independent sums to hide the latency of two FMA units, and few enough for AVX2's 16 registers.
constexpr std::size_t kSums = 12;
constexpr hn::ScalableTag<float> kTag;

template <class... Vectors>
HWY_INLINE float accumulate(std::size_t rounds, float seed, Vectors... sums) {
  const auto factor = hn::Set(kTag, 0.5F * seed);
  auto total = hn::Set(kTag, seed);
  for (std::size_t i = 0; i < rounds; ++i) ((sums = hn::MulAdd(sums, factor, total)), ...);
  ((total = hn::Add(total, sums)), ...);
  return hn::GetLane(total);
}

template <std::size_t... Indices>
HWY_INLINE float accumulate_distinct(std::size_t rounds, float seed,
                                     std::index_sequence<Indices...> /*sums*/) {
  return accumulate(rounds, seed, hn::Set(kTag, seed + static_cast<float>(Indices))...);
}

/// Gives the number of operations done.
double spin(std::size_t rounds) {
  // Through a volatile, the compiler can neither work the loop out nor drop it.
  volatile float opaque = 1;
  opaque = accumulate_distinct(rounds, opaque, std::make_index_sequence<kSums>());
  return static_cast<double>(2 * rounds * kSums * hn::Lanes(kTag));
}

const char* target_name() { return hwy::TargetName(HWY_TARGET); }

}  // namespace shoal::bench::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::bench {
namespace {

HWY_EXPORT(spin);
HWY_EXPORT(target_name);

double gflops(std::size_t threads) {
  constexpr std::size_t kRounds = 10'000'000;
  std::vector<double> operations(threads);
  const auto start = std::chrono::steady_clock::now();
  {
    std::vector<std::jthread> team;
    for (double& done : operations)
      team.emplace_back([&done] { done = HWY_DYNAMIC_DISPATCH(spin)(kRounds); });
  }
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  return operations[0] * static_cast<double>(threads) / elapsed.count() / 1e9;
}

void report(std::size_t threads) {
  const char* const target = HWY_DYNAMIC_DISPATCH(target_name)();
  // Whatever else the machine does can only lower the rate, so the best trial is the truest.
  double best = 0;
  for (int trial = 0; trial < 40; ++trial) best = std::max(best, gflops(threads));
  fmt::print("{{\"gflops\": {:.1f}, \"instructions\": \"{}\"}}\n", best, target);
}

}  // namespace
}  // namespace shoal::bench

int main(int argc, char** argv) {
  const int threads = argc == 2 ? static_cast<int>(std::strtol(argv[1], nullptr, 10)) : 0;
  if (threads < 1) {
    fmt::print(stderr, "usage: fma_peak THREADS\n");
    return 2;
  }
  shoal::bench::report(static_cast<std::size_t>(threads));
}
#endif
