#include "backend/cpu/bf16_kernels.h"

#include <array>
#include <cstdio>
#include <vector>

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include <fmt/core.h>

#include "backend/cpu/gemm.h"
#include "backend/cpu/instruction.h"
#include "backend/cpu/tile_kernel.h"

namespace shoal::detail::cpu {
namespace {

#if defined(__x86_64__)

/// The tile registers of AMX, all at their full size for as long as it lives.
class AmxTiles {
 public:
  AmxTiles() {
    struct alignas(64) Configuration {
      std::uint8_t palette = 1;
      std::array<std::uint8_t, 15> reserved{};
      std::array<std::uint16_t, 16> row_bytes{64, 64, 64, 64, 64, 64, 64, 64};
      std::array<std::uint8_t, 16> rows{16, 16, 16, 16, 16, 16, 16, 16};
    };
    static constexpr Configuration kConfiguration;
    asm volatile("ldtilecfg %0" : : "m"(kConfiguration));
  }
  AmxTiles(const AmxTiles&) = delete;
  AmxTiles& operator=(const AmxTiles&) = delete;
  // Live tiles would add 8 KiB to every switch of threads.
  ~AmxTiles() { asm volatile("tilerelease"); }

  template <int kTile>
  static void zero() {
    asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
  }
  template <int kTile>
  static void load(const float* from, std::int64_t stride) {
    asm volatile("tileloadd (%0,%1,4), %%tmm%c2" : : "r"(from), "r"(stride), "i"(kTile) : "memory");
  }
  template <int kTile>
  static void store(void* to, std::int64_t stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,4)" : : "r"(to), "r"(stride), "i"(kTile) : "memory");
  }
  template <int kSums, int kLeft, int kRight>
  static void add_product() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kLeft), "i"(kRight));
  }
};

bool has_amx() {
  constexpr unsigned kBf16AndTiles = 1U << 22 | 1U << 24;
  // Linux hands out the tiles' state only to a process that asks for it.
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  std::array<unsigned, 4> words{};
  return instruction_set() == "AVX-512" &&
         __get_cpuid_count(7, 0, words.data(), &words[1], &words[2], &words[3]) != 0 &&
         (words[3] & kBf16AndTiles) == kBf16AndTiles &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

[[gnu::target("avx512f"), gnu::flatten]] void multiply_on_amx(const PairedBlock& block) {
  AmxTiles tiles;
  multiply_tiles(tiles, block);
}

constexpr std::array kBf16Kernels{Bf16Kernel{"AMX", has_amx, multiply_on_amx}};

#else

constexpr std::array<Bf16Kernel, 0> kBf16Kernels{};

#endif

/// A product with an edge on every side, and two blocks along the depth. Its operands are small integers, so
/// its sums are exact in any order.
std::vector<float> trial_product(const Bf16Kernel& kernel) {
  constexpr std::int64_t kRows = 37;
  constexpr std::int64_t kColumns = 83;
  constexpr std::int64_t kDepth = 1001;
  const auto numbers = [](std::int64_t count, std::int64_t period) {
    std::vector<float> values(count);
    for (std::int64_t i = 0; i < count; ++i) values[i] = static_cast<float>(i * i % period - 15);
    return values;
  };
  const std::vector<float> a = numbers(kRows * kDepth, 31);
  const std::vector<float> b = numbers(kDepth * kColumns, 29);
  std::vector<float> c(kRows * kColumns);
  gemm({.rows = kRows,
        .columns = kColumns,
        .depth = kDepth,
        .a = {a.data(), kDepth, 1},
        .b = {b.data(), kColumns},
        .c = {c.data(), kColumns},
        .in_bf16 = &kernel});
  return c;
}

}  // namespace

const Bf16Kernel& first_that_agrees(std::span<const Bf16Kernel> table) {
  for (const Bf16Kernel& kernel : table) {
    if (!kernel.is_available()) continue;
    if (trial_product(kernel) == trial_product(kVectorBf16Kernel)) return kernel;
    fmt::print(stderr, "shoal: the {} kernel gave a wrong product, so bf16 runs on vectors.\n", kernel.name);
  }
  return kVectorBf16Kernel;
}

const Bf16Kernel& best_bf16_kernel() {
  static const Bf16Kernel& best = first_that_agrees(kBf16Kernels);
  return best;
}

bool has_bf16_products() { return best_bf16_kernel().multiply != nullptr || has_bf16_vectors(); }

}  // namespace shoal::detail::cpu
