#pragma once

#include <optional>

#include "shoal/element.h"

namespace shoal::python {

/// None stands for byte strings.
using LeafType = std::optional<DType>;

inline data::ValueType value_type(LeafType type) { return type ? data::ValueType(*type) : data::kBytes; }

}  // namespace shoal::python
