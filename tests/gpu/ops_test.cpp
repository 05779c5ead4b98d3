// Every row of the op table, on the GPU against the CPU.

#include "gpu/helpers.h"
#include "ops/table.h"

namespace shoal::test {
namespace {

class Row : public ::testing::TestWithParam<Case> {
 protected:
  static Subject subject(DType dtype) {
    return make_subject([op = GetParam().op](In x) { return Arrays{op(x)}; }, GetParam().operands, dtype);
  }
};

TEST_P(Row, AgreesWithTheCpu) {
  for (const DType dtype : GetParam().dtypes) {
    const Subject own = subject(dtype);
    EXPECT_TRUE(agrees_with_cpu(own.function, own.inputs(0), GetParam().accuracy))
        << "for " << name_of(dtype);
  }
  if (std::ranges::count(GetParam().dtypes, DType::f32) == 0 || !is_differentiable(GetParam(), DType::f32))
    return;
  const Subject gradient = gradient_of(subject(DType::f32));
  EXPECT_TRUE(agrees_with_cpu(gradient.function, gradient.inputs(0), Accuracy::summed)) << "in the gradient";
}

INSTANTIATE_TEST_SUITE_P(Op, Row, ::testing::ValuesIn(op_table()), ::testing::PrintToStringParamName());

}  // namespace
}  // namespace shoal::test
