#pragma once

#include "train/compression.h"

namespace shoal::detail {

/// The places and values of the `fraction` of `flat` that is largest in magnitude, which become zero there.
std::pair<Array, Array> take_largest(std::vector<float>& flat, double fraction);

/// Each worker sends the `fraction` of its elements that are largest in magnitude, over all arrays together.
CompressedSum top_k_sum(double fraction, const WaitLimit& wait);

}  // namespace shoal::detail
