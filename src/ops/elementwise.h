#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ops/promotion.h"
#include "ops/rules.h"

namespace shoal::detail {

/// The cotangent of one input, in the shape of the output.
using Partial = Array (*)(const Backward&);
using Formula = Array (*)(const Attributes&, const Arrays&);

/// An op on operands of one dtype, with a partial for each.
const Op& define_elementwise(const std::string& name, const std::vector<Partial>& partials,
                             Formula formula = nullptr);
/// Here the formula is differentiated. Without one, the op has no gradient.
const Op& define_elementwise(const std::string& name, std::size_t operands, Formula formula = nullptr);

/// The shape to which all broadcast.
Shape common_shape(std::string_view caller, const Types& types);
Batched batch_elementwise(const Batching& call);

}  // namespace shoal::detail
