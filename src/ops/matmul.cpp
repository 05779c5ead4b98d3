#include "ops/promotion.h"
#include "ops/rules.h"
#include "shoal/linalg.h"

namespace shoal {
namespace detail {
namespace {

Shape batch_axes(const Shape& shape) { return part(shape, 0, shape.size() - 2); }

Array flipped(const Array& matrices) { return swapaxes(matrices, -1, -2); }

Array multiply_matrices(const Attributes& attributes, const Array& a, const Array& b);

// [batch..., M, K] times [batch..., K, N]. If there is an "operands" dtype, both are rounded to it first,
// and only then may a back end lack a kernel.
const Op& kMatmul = define_op({
    .name = "matmul",
    .infer =
        [](const Attributes& /*attributes*/, const Types& inputs) {
          Shape shape = inputs.at(0).shape;
          shape.back() = inputs.at(1).shape.back();
          return Types{with_shape(common_type(inputs), shape)};
        },
    .accepts =
        [](const Attributes& attributes, const Types& inputs) {
          if (!are_alike(inputs, 2) || inputs[0].rank() < 2) return false;
          const Shape& a = inputs[0].shape;
          const Shape& b = inputs[1].shape;
          return !b.empty() && b == joined(batch_axes(a), {a.back(), b.back()}) &&
                 (attributes.find("operands") == nullptr || inputs[0].dtype == DType::f32);
        },
    .vjp =
        [](const Backward& b) {
          return Arrays{b.wanted[0] ? multiply_matrices(b.attributes, b.g(), flipped(b.x(1))) : Array(),
                        b.wanted[1] ? multiply_matrices(b.attributes, flipped(b.x(0)), b.g()) : Array()};
        },
    .batch =
        [](const Batching& call) {
          return all_mapped({multiply_matrices(call.attributes, call.inputs[0], call.inputs[1])});
        },
    .decompose =
        [](const Attributes& attributes, const Arrays& inputs) {
          const auto rounded = [&](const Array& x) {
            return astype(astype(x, attributes.dtype("operands")), x.dtype());
          };
          return Arrays{multiply_matrices({}, rounded(inputs[0]), rounded(inputs[1]))};
        },
    .flops =
        [](const KernelSpec& spec) { return 2.0 * spec.outputs[0].size() * spec.inputs[0].shape.back(); },
});

Array multiply_matrices(const Attributes& attributes, const Array& a, const Array& b) {
  if (b.ndim() == 2) {
    // One tall product is faster than a batch, and its gradient for b needs no sum.
    const Shape rows = part(a.shape(), 0, a.ndim() - 1);
    return reshape(call(kMatmul, attributes, {reshape(a, {element_count(rows), a.shape(-1)}), b}),
                   joined(rows, {b.shape(1)}));
  }
  const Shape batch = broadcast_shapes("matmul", batch_axes(a.shape()), batch_axes(b.shape()));
  const auto repeated = [&](const Array& x) {
    return broadcast_to(x, joined(batch, part(x.shape(), x.ndim() - 2)));
  };
  return call(kMatmul, attributes, {repeated(a), repeated(b)});
}

void check_contraction(std::string_view caller, const Array& a, const Array& b) {
  if (a.ndim() == 0 || b.ndim() == 0) {
    fail("{}: {} times {} has a scalar operand. Use * to scale an array.", caller, to_string(a.shape()),
         to_string(b.shape()));
  }
  const std::int64_t rows = b.shape(b.ndim() == 1 ? 0 : -2);
  if (a.shape(-1) != rows) {
    fail(
        "{}: {} times {} contracts {} columns with {} rows. Transpose or reshape an operand so that they "
        "agree.",
        caller, to_string(a.shape()), to_string(b.shape()), a.shape(-1), rows);
  }
}

}  // namespace
}  // namespace detail

using namespace detail;

Array matmul(const Array& a, const Array& b) {
  check_contraction("matmul", a, b);
  const Arrays operands = promote_to_number({a, b});
  Array product = multiply_matrices({}, a.ndim() == 1 ? expand_dims(operands[0], 0) : operands[0],
                                    b.ndim() == 1 ? expand_dims(operands[1], 1) : operands[1]);
  if (a.ndim() == 1) product = squeeze(product, -2);
  if (b.ndim() == 1) product = squeeze(product, -1);
  return common_type(types_of({a, b})).dtype == DType::boolean ? astype(product, DType::boolean) : product;
}

Array dot(const Array& a, const Array& b) {
  if (a.ndim() == 0 || b.ndim() == 0) return a * b;
  check_contraction("dot", a, b);
  if (b.ndim() <= 2) return matmul(a, b);
  const Array columns = moveaxis(b, -2, 0);
  const Shape kept = part(columns.shape(), 1);
  const Array product = matmul(a, reshape(columns, {columns.shape(0), element_count(kept)}));
  return reshape(product, joined(part(a.shape(), 0, a.ndim() - 1), kept));
}

}  // namespace shoal
