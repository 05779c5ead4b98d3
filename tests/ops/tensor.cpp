#include "ops/tensor.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <span>

namespace shoal::test {
namespace {

struct FloatFormat {
  int digits;
  /// The exponents of the smallest and the largest normal number.
  int min_exponent, max_exponent;
  /// In units of 2^(1 - digits). The 16-bit floats compute in f32, so only their last roundings count.
  double rounded_error, summed_error;
};

FloatFormat format_of(DType dtype) {
  if (dtype == DType::bf16) return {8, -126, 127, 2, 4};
  if (dtype == DType::f16) return {11, -14, 15, 2, 4};
  if (dtype == DType::f32) return {24, -126, 127, 8, 128};
  return {53, -1022, 1023, 8, 1024};
}

double round_float(double value, const FloatFormat& format) {
  if (!std::isfinite(value) || value == 0) return value;
  const int last_place = std::max(std::ilogb(value), format.min_exponent) + 1 - format.digits;
  const double result = std::ldexp(std::nearbyint(std::ldexp(value, -last_place)), last_place);
  const bool overflows = result != 0 && std::ilogb(result) > format.max_exponent;
  return overflows ? value * std::numeric_limits<double>::infinity() : result;
}

double round_value(double value, DType dtype) {
  if (dtype == DType::f64) return value;
  if (is_floating(dtype)) return round_float(value, format_of(dtype));
  if (dtype == DType::boolean) return value != 0 ? 1 : 0;
  if (dtype == DType::i64) return std::trunc(value);
  const auto integer = static_cast<std::int64_t>(value);
  if (dtype == DType::u8) return static_cast<std::uint8_t>(integer);
  if (dtype == DType::u32) return static_cast<std::uint32_t>(integer);
  return static_cast<std::int32_t>(integer);
}

std::uint16_t bf16_bits(double value) {
  return static_cast<std::uint16_t>(std::bit_cast<std::uint32_t>(static_cast<float>(value)) >> 16);
}

std::uint16_t f16_bits(double value) {
  const int sign = std::signbit(value) ? 0x8000 : 0;
  if (!std::isfinite(value)) return static_cast<std::uint16_t>(sign | (std::isnan(value) ? 0x7e00 : 0x7c00));
  const int exponent = std::max(std::ilogb(value), -14);
  // A normal number's leading digit carries into the exponent field.
  const auto digits = static_cast<int>(std::ldexp(std::abs(value), 10 - exponent));
  return static_cast<std::uint16_t>(sign | (((exponent + 14) << 10) + digits));
}

template <class T>
T cast(double value) {
  return static_cast<T>(value);
}

template <class T>
Array encode(const Tensor& x, T (*convert)(double)) {
  std::vector<T> elements(x.values.size());
  std::ranges::transform(x.values, elements.begin(), convert);
  return Array::from_bytes(x.dtype, x.shape, std::as_bytes(std::span(elements)));
}

double draw_value(const Operand& operand, DType dtype, std::mt19937_64& random) {
  const double unit = static_cast<double>(random() >> 11) * 0x1p-53;
  if (is_floating(dtype)) return operand.low + unit * (operand.high - operand.low);
  if (dtype == DType::boolean) return unit < 0.5 ? 0 : 1;
  const bool is_signed = dtype == DType::i32 || dtype == DType::i64;
  const double low = std::ceil(is_signed ? operand.low : std::max(operand.low, 0.0));
  return low + std::floor(unit * (std::floor(operand.high) - low + 1));
}

double largest_finite(const Tensor& x) {
  double largest = 0;
  for (const double value : x.values) {
    if (std::isfinite(value)) largest = std::max(largest, std::abs(value));
  }
  return largest;
}

}  // namespace

std::size_t Tensor::offset(const Index& index) const {
  std::int64_t position = 0;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    const std::int64_t entry = index.at(index.size() - shape.size() + axis);
    position = position * shape[axis] + (shape[axis] == 1 ? 0 : entry);
  }
  return static_cast<std::size_t>(position);
}

void for_each_index(const Shape& shape, const std::function<void(const Index&)>& visit) {
  Index index(shape.size());
  for (std::int64_t left = element_count(shape); left > 0; --left) {
    visit(index);
    for (std::size_t axis = shape.size(); axis-- > 0;) {
      if (++index[axis] < shape[axis]) break;
      index[axis] = 0;
    }
  }
}

Tensor tabulate(const Shape& shape, const Element& element) {
  Tensor result{shape, {}};
  for_each_index(shape, [&](const Index& index) { result.values.push_back(element(index)); });
  return result;
}

double sum_over(const Shape& shape, const Element& element) {
  double total = 0;
  for_each_index(shape, [&](const Index& index) { total += element(index); });
  return total;
}

std::optional<Shape> common_shape(const Shape& a, const Shape& b) {
  if (a.size() < b.size()) return common_shape(b, a);
  Shape result = a;
  for (std::size_t axis = 0; axis < b.size(); ++axis) {
    std::int64_t& extent = result[a.size() - b.size() + axis];
    if (extent == 1) extent = b[axis];
    if (b[axis] != 1 && b[axis] != extent) return std::nullopt;
  }
  return result;
}

Index spliced(Index index, int axis, const Index& entries) {
  index.insert(index.erase(index.begin() + axis), entries.begin(), entries.end());
  return index;
}

Tensor rounded_to(Tensor x, DType dtype) {
  for (double& value : x.values) value = round_value(value, dtype);
  x.dtype = dtype;
  return x;
}

Array to_array(const Tensor& x) {
  switch (x.dtype) {
    case DType::boolean:
    case DType::u8:
      return encode(x, cast<std::uint8_t>);
    case DType::u32:
      return encode(x, cast<std::uint32_t>);
    case DType::i32:
      return encode(x, cast<std::int32_t>);
    case DType::i64:
      return encode(x, cast<std::int64_t>);
    case DType::bf16:
      return encode(x, bf16_bits);
    case DType::f16:
      return encode(x, f16_bits);
    case DType::f32:
      return encode(x, cast<float>);
    default:
      return encode(x, cast<double>);
  }
}

Tensor to_tensor(const Array& x) { return {x.shape(), x.to_vector<double>(), x.dtype()}; }

Tensors draw(const std::vector<Operand>& operands, DType dtype, unsigned seed) {
  std::mt19937_64 random(seed);
  Tensors tensors;
  for (const Operand& operand : operands) {
    const DType own = operand.dtype.value_or(dtype);
    std::vector<double> values(static_cast<std::size_t>(element_count(operand.shape)));
    for (std::size_t i = 0; i < values.size(); ++i) {
      values[i] = operand.values.empty() ? draw_value(operand, own, random)
                                         : operand.values[(i + seed) % operand.values.size()];
    }
    tensors.push_back(rounded_to({operand.shape, std::move(values)}, own));
  }
  return tensors;
}

::testing::AssertionResult matches(const Tensor& actual, const Tensor& expected, Accuracy accuracy) {
  if (actual.dtype != expected.dtype || actual.shape != expected.shape) {
    return ::testing::AssertionFailure()
           << "got " << name_of(actual.dtype) << to_string(actual.shape) << ", expected "
           << name_of(expected.dtype) << to_string(expected.shape);
  }
  const bool floating = is_floating(expected.dtype);
  const bool exact = !floating || accuracy == Accuracy::exact;
  const FloatFormat format = format_of(expected.dtype);
  const double unit = std::ldexp(1.0, 1 - format.digits);
  // Below this, results may be flushed to zero.
  const double smallest = std::ldexp(1.0, format.min_exponent);
  const double summed_bound = format.summed_error * unit * std::max(1.0, largest_finite(expected));

  for (std::size_t i = 0; i < actual.values.size(); ++i) {
    const double got = actual.values[i];
    const double want = expected.values[i];
    if (std::isnan(got) && std::isnan(want)) continue;
    if (got == want && (!floating || std::signbit(got) == std::signbit(want))) continue;
    const double bound = accuracy == Accuracy::rounded
                             ? format.rounded_error * unit * std::abs(want) + smallest
                             : summed_bound;
    if (!exact && std::isfinite(want) && std::abs(got - want) <= bound) continue;
    return ::testing::AssertionFailure() << "element " << i << " of " << name_of(actual.dtype)
                                         << to_string(actual.shape) << " is " << got << ", expected " << want;
  }
  return ::testing::AssertionSuccess();
}

}  // namespace shoal::test
