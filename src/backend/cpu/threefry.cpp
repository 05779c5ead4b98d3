// The kernels of random numbers, which are Threefry blocks.

#include <algorithm>
#include <array>
#include <cstdint>

#include "backend/cpu/dispatch.h"
#include "backend/cpu/ranges.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/threefry.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/lanes-inl.h"
#include "backend/cpu/threefry-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shoal::detail::cpu::HWY_NAMESPACE {
namespace {

/// A block costs about as much as a pass over this many elements.
constexpr std::int64_t kCostOfBlock = 8;

HWY_INLINE Pair load_pairs(const std::uint32_t* from, std::int64_t count) {
  std::array<std::uint32_t, 2 * kLanes> words{};
  std::copy_n(from, 2 * count, words.begin());
  Pair pairs{hn::Zero(kWords), hn::Zero(kWords)};
  hn::LoadInterleaved2(kWords, words.data(), pairs.first, pairs.second);
  return pairs;
}

HWY_INLINE void store_pairs(const Pair& pairs, std::uint32_t* to, std::int64_t count) {
  std::array<std::uint32_t, 2 * kLanes> words{};
  hn::StoreInterleaved2(pairs.first, pairs.second, kWords, words.data());
  std::copy_n(words.begin(), 2 * count, to);
}

/// Encrypts each counter with its own key.
class Threefry final : public Kernel {
 public:
  explicit Threefry(const KernelSpec& spec) : blocks_(spec.outputs[0].size() / 2) {}

  void run(const KernelCall& call) const override {
    Ranges::of_tasks(call.context.team, blocks_, kCostOfBlock).run(call.context.team, [&](Range blocks) {
      encrypt(call, blocks);
    });
  }

 private:
  static void encrypt(const KernelCall& call, Range blocks) {
    for (std::int64_t i = blocks.begin; i < blocks.end; i += kLanes) {
      const std::int64_t count = std::min(kLanes, blocks.end - i);
      const Pair keys = load_pairs(call.input<std::uint32_t>(0) + 2 * i, count);
      const Pair counters = load_pairs(call.input<std::uint32_t>(1) + 2 * i, count);
      store_pairs(threefry(keys, counters), call.output<std::uint32_t>(0) + 2 * i, count);
    }
  }

  std::int64_t blocks_;
};

/// For each key, one word from each of the 64-bit counters 0, 1, 2 and so on.
class RandomBits final : public Kernel {
 public:
  explicit RandomBits(const KernelSpec& spec)
      : keys_(spec.inputs[0].size() / 2),
        count_(spec.attributes.integer("count")),
        counters_(count_, kSmallestTask / kCostOfBlock, kLanes) {}

  void run(const KernelCall& call) const override {
    const Ranges tasks =
        Ranges::of_tasks(call.context.team, keys_ * counters_.count(), counters_.longest() * kCostOfBlock);
    tasks.run(call.context.team, [&](Range pieces) {
      for (std::int64_t piece = pieces.begin; piece < pieces.end; ++piece) {
        const std::int64_t key = piece / counters_.count();
        generate(call.input<std::uint32_t>(0) + 2 * key, counters_[piece % counters_.count()],
                 call.output<std::uint32_t>(0) + key * count_);
      }
    });
  }

 private:
  static void generate(const std::uint32_t* key_words, Range counters, std::uint32_t* out) {
    const Pair key{hn::Set(kWords, key_words[0]), hn::Set(kWords, key_words[1])};
    const Words lane_numbers = hn::Iota(kWords, 0);
    for_each_vector(counters.size(), [&](std::int64_t i, auto lanes) HWY_ATTR {
      // A vector starts on a multiple of its length, so its counters share their high word.
      const std::int64_t first = counters.begin + i;
      const Pair bits =
          threefry(key, {hn::Set(kWords, static_cast<std::uint32_t>(first >> 32)),
                         hn::Add(hn::Set(kWords, static_cast<std::uint32_t>(first)), lane_numbers)});
      lanes.store(hn::Xor(bits.first, bits.second), out + first);
    });
  }

  std::int64_t keys_;
  std::int64_t count_;
  Ranges counters_;
};

KernelPtr bind_threefry(const KernelSpec& spec) { return bind_kernel<Threefry>(spec); }
KernelPtr bind_random_bits(const KernelSpec& spec) { return bind_kernel<RandomBits>(spec); }

}  // namespace
}  // namespace shoal::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::detail::cpu {
namespace {

HWY_EXPORT(bind_threefry);
HWY_EXPORT(bind_random_bits);

const Registration kThreefry({"threefry", SHOAL_BIND_BEST(bind_threefry)});
const Registration kRandomBits({"random_bits", SHOAL_BIND_BEST(bind_random_bits)});

}  // namespace
}  // namespace shoal::detail::cpu
#endif
