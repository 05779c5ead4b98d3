#pragma once

#include "train/compression.h"

namespace shoal::detail {

/// Each matrix M travels as two thin factors, P = M Q and then Q = M' P, which is one round of power
/// iteration from the last step's Q (Vogels, Karimireddy and Jaggi, 2019). What is too small to gain travels
/// whole.
CompressedSum power_sgd_sum(int rank, const WaitLimit& wait);

}  // namespace shoal::detail
