#pragma once

#include <cstddef>
#include <string_view>

#include "runtime/kernel_entry.h"

namespace shoal::detail::cpu {

/// A kernel file registers its entries by defining objects of this type.
struct Registration {
  explicit Registration(const KernelEntry& entry);
};

/// Null if the op has no CPU kernel.
const KernelEntry* find_kernel(std::string_view op);

/// Aligned memory of the calling thread, for the length of one task. It grows once and is then reused.
std::byte* thread_scratch(std::size_t bytes);

}  // namespace shoal::detail::cpu
