#pragma once

// The elementwise ops that are no links of a chain, each as a loop over one tile.

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "graph/attributes.h"
#include "graph/type.h"

namespace shoal::detail::cpu {

inline constexpr std::size_t kMostOperands = 6;

/// The operands are dense and may be unaligned; the result may be one of them. An element's result does not
/// depend on its position.
using Instruction = void (*)(const std::byte* const* operands, std::byte* result, std::int64_t count);

/// Null if the op is not elementwise, or has no loop for these dtypes.
Instruction find_instruction(std::string_view op, const Attributes& attributes, const Types& inputs);

/// `where` for f32, in the widest vectors of this processor.
Instruction vector_choice();
/// "AVX2" and so on.
std::string_view instruction_set();
/// Keeps kernels to AVX2, or to the baseline. Call it before any is bound.
void limit_highway(bool keep_avx2);

/// Repeats a value of four bytes.
void fill_words(std::byte* to, std::int64_t count, const std::byte* value);

Instruction copy_instruction(DType dtype);

}  // namespace shoal::detail::cpu
