// Runs every check on every row of the table, for each of the row's dtypes.

#include "ops/table.h"

#include <algorithm>
#include <exception>

#include <gtest/gtest.h>

#include "ops/properties.h"

namespace shoal::test {

namespace {

/// The rows that have derivatives, with only the dtypes in which they do.
Table differentiable_table() {
  Table table = op_table();
  for (Case& row : table)
    std::erase_if(row.dtypes, [&](DType dtype) { return !is_differentiable(row, dtype); });
  std::erase_if(table, [](const Case& row) { return row.dtypes.empty(); });
  return table;
}

class TableTest : public ::testing::TestWithParam<Case> {
 protected:
  static Subject subject(DType dtype) {
    return make_subject([op = GetParam().op](In x) { return Arrays{op(x)}; }, GetParam().operands, dtype);
  }

  static Accuracy compiled_accuracy() {
    return GetParam().accuracy == Accuracy::contracted ? Accuracy::contracted : Accuracy::exact;
  }

  static void for_each_dtype(const std::function<::testing::AssertionResult(DType)>& check) {
    for (const DType dtype : GetParam().dtypes) {
      try {
        EXPECT_TRUE(check(dtype)) << "for " << name_of(dtype);
      } catch (const std::exception& error) {
        ADD_FAILURE() << error.what() << "\nfor " << name_of(dtype);
      }
    }
  }
};

class Value : public TableTest {};

TEST_P(Value, MatchesReference) {
  const Case& row = GetParam();
  for_each_dtype([&](DType dtype) {
    const Tensor expected = rounded_to(row.reference(draw(row.operands, dtype, 0)), row.result(dtype));
    return matches(to_tensor(row.op(subject(dtype).inputs(0))), expected, row.accuracy);
  });
}

TEST_P(Value, VmapMatchesLoop) {
  for_each_dtype([](DType dtype) { return vmap_matches_loop(subject(dtype), GetParam().accuracy); });
}

TEST_P(Value, CompiledMatchesUnfused) {
  for_each_dtype([](DType dtype) { return compiled_matches_unfused(subject(dtype), compiled_accuracy()); });
  for_each_dtype([](DType dtype) { return compiled_handles_views(subject(dtype), compiled_accuracy()); });
  for_each_dtype([](DType dtype) { return compiled_handles_donation(subject(dtype), compiled_accuracy()); });
}

class Gradient : public TableTest {};

TEST_P(Gradient, MatchesDifferences) {
  EXPECT_TRUE(gradient_matches_differences(subject(DType::f64)));
  EXPECT_TRUE(gradient_matches_differences(batch_of(subject(DType::f64)))) << "through vmap";
  EXPECT_TRUE(gradient_matches_differences(gradient_of(subject(DType::f64)))) << "in the second derivative";
}

// f64 runs decompositions, and the narrower floats run the tuned kernels.
TEST_P(Gradient, MatchesF64) {
  for_each_dtype([](DType dtype) { return matches_f64(gradient_of(subject(dtype))); });
  EXPECT_TRUE(matches_f64(gradient_of(gradient_of(subject(DType::f32))))) << "in the second derivative";
}

TEST_P(Gradient, VmapMatchesLoop) {
  for_each_dtype(
      [](DType dtype) { return vmap_matches_loop(gradient_of(subject(dtype)), Accuracy::summed); });
}

TEST_P(Gradient, CompiledMatchesUnfused) {
  for_each_dtype(
      [](DType dtype) { return compiled_matches_unfused(gradient_of(subject(dtype)), compiled_accuracy()); });
  EXPECT_TRUE(compiled_handles_views(gradient_of(subject(DType::f32)), compiled_accuracy()));
  EXPECT_TRUE(compiled_handles_donation(gradient_of(subject(DType::f32)), compiled_accuracy()));
}

INSTANTIATE_TEST_SUITE_P(Op, Value, ::testing::ValuesIn(op_table()), ::testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Op, Gradient, ::testing::ValuesIn(differentiable_table()),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace shoal::test
