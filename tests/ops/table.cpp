#include "ops/table.h"

#include "shoal/autodiff.h"
#include "shoal/math.h"

namespace shoal::test {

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
