// Type promotion, reading and printing.

#include "shoal/array.h"

#include <array>
#include <limits>
#include <sstream>

#include <gmock/gmock.h>

#include "ops/table.h"
#include "shoal/core.h"
#include "support/checks.h"

namespace shoal::test {
namespace {

using enum DType;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

TEST(Promotion, FollowsJaxsLattice) {
  // Rows and columns are in the order of kAll.
  const std::array<std::array<DType, 9>, 9> expected{{
      {boolean, u8, u32, i32, i64, bf16, f16, f32, f64},
      {u8, u8, u32, i32, i64, bf16, f16, f32, f64},
      {u32, u32, u32, i64, i64, bf16, f16, f32, f64},
      {i32, i32, i64, i32, i64, bf16, f16, f32, f64},
      {i64, i64, i64, i64, i64, bf16, f16, f32, f64},
      {bf16, bf16, bf16, bf16, bf16, bf16, f32, f32, f64},
      {f16, f16, f16, f16, f16, f32, f16, f32, f64},
      {f32, f32, f32, f32, f32, f32, f32, f32, f64},
      {f64, f64, f64, f64, f64, f64, f64, f64, f64},
  }};
  for (std::size_t i = 0; i < kAll.size(); ++i) {
    for (std::size_t j = 0; j < kAll.size(); ++j) {
      SCOPED_TRACE(std::string(name_of(kAll[i])) + " with " + std::string(name_of(kAll[j])));
      EXPECT_EQ(promote_types(kAll[i], kAll[j]), expected[i][j]);
      EXPECT_TRUE(same_bits(ones({2}, kAll[i]) * ones({2}, kAll[j]), ones({2}, expected[i][j])));
    }
  }
}

TEST(Promotion, PlainNumbersTakeTheArraysDtype) {
  for (const DType dtype : kAll) {
    SCOPED_TRACE(name_of(dtype));
    const Array x = ones({2}, dtype);
    EXPECT_EQ((x * true).dtype(), dtype);
    EXPECT_EQ((x * 2).dtype(), dtype == boolean ? i32 : dtype);
    EXPECT_EQ((0.5 * x).dtype(), float_type(dtype));
    EXPECT_EQ(where(x > 0, 0.5, x).dtype(), float_type(dtype));
  }
}

TEST(Promotion, WeaknessLastsUntilADtypeIsChosen) {
  const Array half = ones({2}, bf16);
  EXPECT_EQ((half * (Array(1) / 3)).dtype(), bf16);
  EXPECT_EQ((half * sqrt(Array(2.0))).dtype(), bf16);
  EXPECT_EQ((half * (arange(2) * 0.5)).dtype(), bf16);
  EXPECT_EQ((half * astype(0.5, f32)).dtype(), f32);
  EXPECT_EQ((half * full({}, 0.5)).dtype(), f32);
}

TEST(Promotion, WeaknessPassesThroughTransforms) {
  const auto times = [](const Array& x, const Array& factor) { return x * factor; };
  const auto compiled = jit(times);
  const Array half = ones({2}, bf16);
  EXPECT_EQ(compiled(half, Array(0.5)).dtype(), bf16);
  EXPECT_EQ(compiled(half, full({}, 0.5)).dtype(), f32);
  EXPECT_EQ(vmap(times, {.in_axes = {0, kBroadcast}})(half, Array(0.5)).dtype(), bf16);
}

TEST(Promotion, PlainNumbersKeepAllTheirDigits) {
  EXPECT_EQ((ones({}, f64) * 0.1).item<double>(), 0.1);
  EXPECT_EQ(full({}, 0.1, f64).item<double>(), 0.1);
  constexpr std::int64_t kLarge = (std::int64_t{1} << 60) + 1;
  EXPECT_EQ((zeros({}, i64) + kLarge).item<std::int64_t>(), kLarge);
  EXPECT_EQ((zeros({}, u32) + 4000000000U).item<std::uint32_t>(), 4000000000U);
}

TEST(Array, DescribesItself) {
  const Array x(std::vector<float>{1, 2, 3, 4, 5, 6}, {2, 3});
  EXPECT_EQ(x.dtype(), f32);
  EXPECT_EQ(x.shape(), Shape({2, 3}));
  EXPECT_EQ(x.shape(-1), 3);
  EXPECT_EQ(x.nbytes(), 24);
  EXPECT_FALSE(x.weakly_typed());
  EXPECT_TRUE(Array(1.5).weakly_typed());
  EXPECT_FALSE(Array().defined());
  EXPECT_TRUE(x.is(Array(x)));
  EXPECT_FALSE(x.is(x + 1));
}

TEST(Array, ConvertsWhatIsRead) {
  const Array x = array({-1.5F, 0.0F, 300.7F});
  EXPECT_THAT(x.to_vector<std::int32_t>(), ElementsAre(-1, 0, 300));
  EXPECT_THAT((x != 0).to_vector<std::uint8_t>(), ElementsAre(1, 0, 1));
  EXPECT_EQ(astype(x, bf16)[0].item<float>(), -1.5F);
  EXPECT_TRUE(x[-1].item<bool>());
}

TEST(Array, OwnsItsValues) {
  std::vector<std::int32_t> values{1, 2};
  const Array copied = array(values);
  values[0] = 7;
  EXPECT_THAT(copied.to_vector<std::int32_t>(), ElementsAre(1, 2));

  const Array built =
      Array::build(u8, {3}, [](std::span<std::byte> out) { std::ranges::fill(out, std::byte{9}); });
  EXPECT_THAT(built.to_vector<std::int32_t>(), ElementsAre(9, 9, 9));
}

TEST(Printing, LinesUpNestedRows) {
  EXPECT_EQ(to_string(Array(3)), "3");
  EXPECT_EQ(to_string(reshape(arange(4) * 5, {2, 2})), "[[ 0  5]\n [10 15]]");
  EXPECT_EQ(to_string(reshape(arange(4), {2, 1, 2})), "[[[0 1]]\n\n [[2 3]]]");
  EXPECT_EQ(to_string(zeros({0})), "[]");
  std::ostringstream stream;
  stream << (arange(2) > 0);
  EXPECT_EQ(stream.str(), "[false  true]");
}

TEST(Printing, ShowsEnoughDigitsToTellValuesApart) {
  EXPECT_THAT(to_string(array({0.1F})), HasSubstr("0.1]"));
  EXPECT_THAT(to_string(array({std::numeric_limits<std::int64_t>::max()})), HasSubstr("9223372036854775807"));
  const std::string special = to_string(array({kNan, -kInf}));
  EXPECT_THAT(special, HasSubstr("nan"));
  EXPECT_THAT(special, HasSubstr("-inf"));
}

TEST(Printing, LeavesOutTheMiddleOfLargeArrays) {
  EXPECT_EQ(to_string(arange(2000)), "[   0    1    2 ... 1997 1998 1999]");
  EXPECT_LT(to_string(zeros({300, 300, 3})).size(), 2000);
}

TEST(Printing, ShowsATracersType) {
  std::string text;
  jit([&](const Array& x) {
    text = to_string(x);
    return x;
  })(zeros({2, 3}));
  EXPECT_THAT(text, HasSubstr("f32[2,3]"));
}

}  // namespace
}  // namespace shoal::test
