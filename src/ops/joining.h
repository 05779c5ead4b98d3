#pragma once

#include "shoal/array.h"

namespace shoal::detail {

/// Puts `value` before, after and between the elements of each axis.
Array pad_with_gaps(const Array& x, const Shape& before, const Shape& after, const Shape& gaps, double value);

}  // namespace shoal::detail
