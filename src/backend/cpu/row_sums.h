#pragma once

#include <cstdint>

#include "base/team.h"

namespace shoal::detail::cpu {

/// Adds up `rows` rows of `width` elements, `stride` apart. Kernels merge their tasks' partial sums with it.
void sum_rows(const Team& team, const float* x, std::int64_t rows, std::int64_t stride, std::int64_t width,
              float* out);

}  // namespace shoal::detail::cpu
