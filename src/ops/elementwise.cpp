#include "ops/elementwise.h"

#include <algorithm>
#include <utility>

namespace shoal::detail {
namespace {

Op elementwise_op(const std::string& name, std::size_t operands, Formula formula) {
  Op op{
      .name = name,
      .infer =
          [name](const Attributes& /*attributes*/, const Types& inputs) {
            check_one_dtype(name, inputs);
            return Types{with_shape(common_type(inputs), common_shape(name, inputs))};
          },
      .accepts = [operands](const Attributes& /*attributes*/,
                            const Types& inputs) { return inputs.size() == operands; },
      .batch = batch_elementwise,
      .elementwise = true,
  };
  if (formula != nullptr) {
    op.decompose = [formula](const Attributes& attributes, const Arrays& inputs) {
      return Arrays{formula(attributes, inputs)};
    };
  }
  return op;
}

}  // namespace

const Op& define_elementwise(const std::string& name, const std::vector<Partial>& partials, Formula formula) {
  Op op = elementwise_op(name, partials.size(), formula);
  op.vjp = [partials](const Backward& b) {
    Arrays cotangents(partials.size());
    for (std::size_t i = 0; i < partials.size(); ++i) {
      if (b.wanted[i]) cotangents[i] = unbroadcast(partials[i](b), b.x(i).shape());
    }
    return cotangents;
  };
  return define_op(std::move(op));
}

const Op& define_elementwise(const std::string& name, std::size_t operands, Formula formula) {
  Op op = elementwise_op(name, operands, formula);
  op.blocks_gradient = formula == nullptr;
  return define_op(std::move(op));
}

Shape common_shape(std::string_view caller, const Types& types) {
  Shape shape;
  for (const Type& type : types) shape = broadcast_shapes(caller, shape, type.shape);
  return shape;
}

Batched batch_elementwise(const Batching& call) {
  Arrays inputs = call.inputs;
  int rank = 0;
  for (std::size_t i = 0; i < inputs.size(); ++i)
    rank = std::max(rank, inputs[i].ndim() + (call.mapped[i] ? 0 : 1));
  // Broadcasting aligns the last axes, so mapped inputs are filled up behind the mapped axis.
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (!call.mapped[i]) continue;
    Shape shape = inputs[i].shape();
    shape.insert(shape.begin() + 1, rank - inputs[i].ndim(), 1);
    inputs[i] = reshape(inputs[i], std::move(shape));
  }
  return all_mapped(apply_op(call.op, call.attributes, inputs));
}

}  // namespace shoal::detail
