#pragma once

#include "backend/cpu/product.h"

namespace shoal::detail::cpu {

/// Whether oneDNN can read these operands and is faster than `multiply` at this size. It copies both of
/// them into panels, which only pays when every extent is large.
bool suits_onednn(const Product& product);

/// Computes a product that `suits_onednn` on the calling thread.
void multiply_with_onednn(const Product& product);

}  // namespace shoal::detail::cpu
