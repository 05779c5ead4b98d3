#include "runtime/assembly.h"

#include "base/numeric.h"

namespace shoal::detail {

Assembly::Assembly(const KernelSpec& spec) {
  Layout place = Layout::dense(spec.outputs[0]);
  if (spec.op == "concatenate") {
    const std::int64_t axis = spec.attributes.integer("axis");
    for (const Layout& input : spec.inputs) {
      place.shape = input.shape;
      places.push_back(place.collapsed());
      place.offset += input.shape[axis] * place.strides[axis];
    }
    return;
  }
  encode_number(spec.attributes.number("value"), place.dtype, &filler.emplace(0));
  place.shape = spec.inputs[0].shape;
  for (int axis = 0; axis < place.rank(); ++axis) {
    place.offset += spec.attributes.integers("before")[axis] * place.strides[axis];
    place.strides[axis] *= spec.attributes.integers("gaps")[axis] + 1;
  }
  places.push_back(place.collapsed());
}

}  // namespace shoal::detail
