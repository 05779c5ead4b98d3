#pragma once

#include "train/compression.h"

namespace shoal::detail {

/// Each worker sends the `fraction` of its elements that are largest in magnitude, over all arrays together.
CompressedSum top_k_sum(double fraction, const WaitLimit& wait);

}  // namespace shoal::detail
