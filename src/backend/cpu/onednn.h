#pragma once

#include <cstdint>

#include "backend/cpu/product.h"

namespace shoal::detail::cpu {

/// Whether oneDNN beats `multiply` at this size. It packs both operands, which pays only if all extents are
/// large.
bool is_large_enough_for_onednn(std::int64_t rows, std::int64_t columns, std::int64_t depth);

/// Whether the product is large enough, and oneDNN can read its operands.
bool suits_onednn(const Product& product);

/// Keeps oneDNN to AVX2, or to the least that it has kernels for.
void limit_onednn(bool keep_avx2);

/// Computes a product that `suits_onednn` on the calling thread.
void multiply_with_onednn(const Product& product);

}  // namespace shoal::detail::cpu
