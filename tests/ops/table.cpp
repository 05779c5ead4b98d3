#include "ops/table.h"

#include <algorithm>

#include "shoal/autodiff.h"
#include "shoal/math.h"

namespace shoal::test {

std::ostream& operator<<(std::ostream& stream, const Case& row) { return stream << row.name; }

bool is_differentiable(const Case& row, DType dtype) {
  const auto is_listed = [&](const Operand& x) {
    return !x.values.empty() && is_floating(x.dtype.value_or(dtype));
  };
  return is_floating(dtype) && row.result(DType::f64) == DType::f64 && row.result(dtype) == dtype &&
         !row.operands.empty() && std::ranges::none_of(row.operands, is_listed);
}

Table op_table() {
  Table table;
  add_elementwise_cases(table);
  add_reduction_cases(table);
  add_manipulation_cases(table);
  add_linalg_cases(table);
  return table;
}

Op first_gradient(const Op& op) {
  return [=](In x) { return grad([&](In inputs) { return sum(op(inputs)); })(x)[0]; };
}

}  // namespace shoal::test
