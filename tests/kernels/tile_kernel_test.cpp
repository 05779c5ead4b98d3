// The micro-kernel for AMX, on an emulation of its instructions and on the processor's own.

#include "backend/cpu/tile_kernel.h"

#include <bit>
#include <cstring>

#include <gmock/gmock.h>

#include "backend/cpu/gemm.h"
#include "base/numeric.h"
#include "kernels/harness.h"

namespace shoal::detail::cpu {
namespace {

using test::Index;

/// TILEZERO, TILELOADD, TILESTORED and TDPBF16PS on full tiles, as Intel's manual defines them.
class EmulatedTiles {
 public:
  template <int kTile>
  void zero() {
    tiles_[kTile] = {};
  }
  template <int kTile>
  void load(const float* from, Index stride) {
    for (Index row = 0; row < kTileSide; ++row)
      std::memcpy(tiles_[kTile][row].data(), from + row * stride, sizeof(Row));
  }
  template <int kTile>
  void store(float* to, Index stride) {
    for (Index row = 0; row < kTileSide; ++row)
      std::memcpy(to + row * stride, tiles_[kTile][row].data(), sizeof(Row));
  }
  template <int kSums, int kLeft, int kRight>
  void add_product() {
    static_assert(kSums != kLeft && kSums != kRight && kLeft != kRight);
    for (Index m = 0; m < kTileSide; ++m) {
      for (Index n = 0; n < kTileSide; ++n) {
        float even = 0;
        float odd = 0;
        for (Index k = 0; k < kTileSide; ++k) {
          const std::uint32_t a = tiles_[kLeft][m][k];
          const std::uint32_t b = tiles_[kRight][k][n];
          even += bf16_to_float(a & 0xFFFFU) * bf16_to_float(b & 0xFFFFU);
          odd += bf16_to_float(a >> 16U) * bf16_to_float(b >> 16U);
        }
        std::uint32_t& sum = tiles_[kSums][m][n];
        sum = std::bit_cast<std::uint32_t>(std::bit_cast<float>(sum) + (even + odd));
      }
    }
  }

 private:
  using Row = std::array<std::uint32_t, kTileSide>;
  std::array<std::array<Row, kTileSide>, 8> tiles_{};
};

void multiply_emulated(const PairedBlock& block) {
  EmulatedTiles tiles;
  multiply_tiles(tiles, block);
}

constexpr Bf16Kernel kEmulated{"emulated", [] { return true; }, multiply_emulated};

/// Adds to a result whose rows have gaps, which must stay as they are.
std::vector<float> product_by(const Bf16Kernel& kernel, Index rows, Index depth, Index columns,
                              bool is_transposed) {
  const auto floats = [](const test::Tensor& x) {
    return std::vector<float>(x.values.begin(), x.values.end());
  };
  const std::vector<float> a = floats(test::random_floats({rows, depth}, 1));
  const std::vector<float> b = floats(test::random_floats({depth, columns}, 2));
  std::vector<float> c(rows * (columns + 3), 1);
  gemm({.rows = rows,
        .columns = columns,
        .depth = depth,
        .a = {a.data(), is_transposed ? 1 : depth, is_transposed ? rows : 1},
        .b = {b.data(), is_transposed ? 1 : columns, is_transposed ? depth : 1},
        .c = {c.data(), columns + 3},
        .accumulate = true,
        .in_bf16 = &kernel});
  return c;
}

TEST(TileKernel, AgreesWithTheVectorKernelAtEveryEdge) {
  for (const auto [rows, depth, columns] : {std::array<Index, 3>{1, 1, 1},
                                            {32, 32, 32},
                                            {17, 33, 15},
                                            {33, 401, 81},
                                            {70, 2, 130},
                                            {130, 35, 70}}) {
    for (const bool is_transposed : {false, true}) {
      const std::vector<float> expected = product_by(kVectorBf16Kernel, rows, depth, columns, is_transposed);
      for (const Bf16Kernel* const kernel : {&kEmulated, &best_bf16_kernel()}) {
        EXPECT_THAT(product_by(*kernel, rows, depth, columns, is_transposed),
                    ::testing::Pointwise(::testing::FloatNear(5e-5), expected))
            << kernel->name << " on " << rows << " x " << depth << " x " << columns;
      }
    }
  }
}

TEST(TileKernel, OneThatGivesAWrongProductStandsDown) {
  const auto forgets_to_add = [](const PairedBlock& block) {
    PairedBlock replacing = block;
    replacing.accumulate = false;
    multiply_emulated(replacing);
  };
  const std::array table{Bf16Kernel{"absent", [] { return false; }, [](const PairedBlock&) { FAIL(); }},
                         Bf16Kernel{"faulty", [] { return true; }, forgets_to_add}, kEmulated};
  ::testing::internal::CaptureStderr();
  EXPECT_EQ(first_that_agrees(table).name, "emulated");
  EXPECT_EQ(first_that_agrees(std::span(table).first(2)).name, "vectors");
  EXPECT_THAT(::testing::internal::GetCapturedStderr(),
              ::testing::HasSubstr("the faulty kernel gave a wrong product"));
}

}  // namespace
}  // namespace shoal::detail::cpu
