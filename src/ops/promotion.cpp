#include "ops/promotion.h"

#include <optional>
#include <utility>

#include "base/numeric.h"
#include "ops/elementwise.h"

namespace shoal {
namespace detail {
namespace {

const Op& kCast = define_op({
    .name = "cast",
    .infer =
        [](const Attributes& attributes, const Types& inputs) {
          return Types{{attributes.dtype("dtype"), inputs.at(0).shape, attributes.flag("weak")}};
        },
    .accepts = takes_one,
    .vjp = [](const Backward& b) { return Arrays{convert(b.g(), b.x().dtype())}; },
    .batch = batch_elementwise,
    // Kernels convert the 16-bit floats to and from f32 alone.
    .decompose =
        [](const Attributes& attributes, const Arrays& inputs) {
          return Arrays{convert(convert(inputs[0], DType::f32), attributes.dtype("dtype"))};
        },
    .elementwise = true,
});

const Op& kBitcast = define_op({
    .name = "bitcast",
    .infer =
        [](const Attributes& attributes, const Types& inputs) {
          const DType dtype = attributes.dtype("dtype");
          if (size_of(dtype) != size_of(inputs.at(0).dtype) || dtype == DType::boolean) {
            fail("bitcast: {} cannot be read as {}. Choose a numeric dtype of the same size, or use astype.",
                 to_string(inputs[0]), name_of(dtype));
          }
          return Types{{dtype, inputs[0].shape}};
        },
    .accepts = takes_one,
    .batch = batch_elementwise,
    .elementwise = true,
    .blocks_gradient = true,
});

/// Booleans, then integers, then floats.
int kind_rank(DType dtype) {
  return static_cast<int>(dtype != DType::boolean) + static_cast<int>(is_floating(dtype));
}

/// A number too large for i32 may meet u32, as masks and keys do, but must not silently lose its high bits.
void check_fits(const Array& x, DType dtype) {
  const auto* literal = held_as<Literal>(x);
  if (literal == nullptr || x.dtype() != DType::i64 || !is_integer(dtype)) return;
  const std::int64_t value = std::get<std::int64_t>(*literal);
  if (dtype != DType::u32 || !std::in_range<std::uint32_t>(value)) {
    fail("the number {} does not fit in {}. Convert the other operand with astype(x, DType::i64).", value,
         name_of(dtype));
  }
}

Arrays promote_to_kind(const Arrays& operands, DType least) {
  Type common = common_type(types_of(operands));
  if (kind_rank(common.dtype) < kind_rank(least)) common.dtype = least;
  Arrays promoted = operands;
  for (Array& x : promoted) {
    if (x.dtype() == common.dtype) continue;
    check_fits(x, common.dtype);
    x = convert(x, common.dtype, common.weak);
  }
  return promoted;
}

}  // namespace

Array convert(const Array& x, DType dtype, bool weak) {
  if (x.dtype() == dtype && x.weakly_typed() == weak) return x;
  if (const auto* literal = held_as<Literal>(x)) return make_literal(*literal, dtype, weak);
  return call(kCast, {{"dtype", dtype}, {"weak", weak}}, {x});
}

Arrays convert(const Arrays& arrays, const Types& types) {
  Arrays converted;
  for (std::size_t i = 0; i < arrays.size(); ++i)
    converted.push_back(convert(arrays[i], types[i].dtype, types[i].weak));
  return converted;
}

Type common_type(const Types& types) {
  std::optional<DType> strong;
  std::optional<DType> weak;
  for (const Type& type : types) {
    std::optional<DType>& side = type.weak ? weak : strong;
    side = promote_types(side.value_or(type.dtype), type.dtype);
  }
  if (weak && (!strong || kind_rank(*weak) > kind_rank(*strong))) return {*weak, {}, true};
  return {strong.value_or(DType::f32)};
}

Arrays promote(const Arrays& operands) { return promote_to_kind(operands, DType::boolean); }
Arrays promote_to_float(const Arrays& operands) { return promote_to_kind(operands, DType::f32); }
Arrays promote_to_number(const Arrays& operands) { return promote_to_kind(operands, DType::i32); }

}  // namespace detail

Array astype(const Array& x, DType dtype) { return detail::convert(x, dtype); }

Array bitcast(const Array& x, DType dtype) { return detail::call(detail::kBitcast, {{"dtype", dtype}}, {x}); }

}  // namespace shoal
