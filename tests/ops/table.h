#pragma once

// The table of op cases. It says what each op computes, and nothing of how that is checked or where it runs.

#include <functional>
#include <limits>
#include <ostream>
#include <string>
#include <vector>

#include "ops/tensor.h"

namespace shoal::test {

using DTypes = std::vector<DType>;
using Op = std::function<Array(const Arrays&)>;
using Reference = std::function<Tensor(const Tensors&)>;

/// Maps the dtype under test to the result's.
using ResultType = std::function<DType(DType)>;
inline DType same_type(DType dtype) { return dtype; }
inline DType float_type(DType dtype) { return is_floating(dtype) ? dtype : DType::f32; }
inline ResultType always(DType dtype) {
  return [=](DType) { return dtype; };
}

/// Derivatives are checked unless a floating-point operand is listed: lists hold ties, kinks and values that
/// are not finite, where differences say nothing. A row checks a gradient there by making it the op.
struct Case {
  std::string name;
  DTypes dtypes;
  std::vector<Operand> operands;
  Op op;
  /// Its result is rounded to the result's dtype afterwards.
  Reference reference;
  Accuracy accuracy = Accuracy::exact;
  ResultType result = same_type;
};
using Table = std::vector<Case>;

void add_elementwise_cases(Table& table);
void add_reduction_cases(Table& table);
void add_manipulation_cases(Table& table);
void add_linalg_cases(Table& table);

Table op_table();
bool is_differentiable(const Case& row, DType dtype);
std::ostream& operator<<(std::ostream& stream, const Case& row);

// Shorthand for writing rows.

using In = const Arrays&;
using Host = const Tensors&;
using At = const Index&;

inline const DTypes kF32{DType::f32};
inline const DTypes kWideFloats{DType::f32, DType::f64};
inline const DTypes kFloats{DType::bf16, DType::f16, DType::f32, DType::f64};
inline const DTypes kIntegers{DType::u8, DType::u32, DType::i32, DType::i64};
inline const DTypes kBits{DType::boolean, DType::u8, DType::u32, DType::i32, DType::i64};
inline const DTypes kNumbers{DType::u8,   DType::u32, DType::i32, DType::i64,
                             DType::bf16, DType::f16, DType::f32, DType::f64};
inline const DTypes kAll{DType::boolean, DType::u8,  DType::u32, DType::i32, DType::i64,
                         DType::bf16,    DType::f16, DType::f32, DType::f64};

inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
inline constexpr double kInf = std::numeric_limits<double>::infinity();

inline Operand indices(const Shape& shape, double low, double high) {
  return typed(DType::i32, drawn(shape, low, high));
}
inline Operand booleans(const Shape& shape) { return typed(DType::boolean, drawn(shape)); }

/// The gradient of sum(op(x)) for x[0].
Op first_gradient(const Op& op);

}  // namespace shoal::test
