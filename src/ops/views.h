#pragma once

#include "shoal/array.h"

namespace shoal::detail {

/// `x` itself, as a new value: what is computed from it is never merged with what was computed from `x`.
Array barrier(const Array& x);

}  // namespace shoal::detail
