#pragma once

#include "runtime/kernel.h"

namespace shoal::detail::cpu {

/// A kernel for "conv", "conv_input_grad" or "conv_weight_grad" that takes 16 multiplications where the
/// definition has 36. Null unless the window is a plain 3x3 one, with enough channels and pixels to repay it.
KernelPtr bind_winograd(const KernelSpec& spec);

}  // namespace shoal::detail::cpu
