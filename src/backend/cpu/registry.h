#pragma once

#include <string_view>

#include "runtime/kernel_entry.h"

namespace shoal::detail::cpu {

/// A kernel file registers its entries by defining objects of this type.
struct Registration {
  explicit Registration(const KernelEntry& entry);
};

/// Null if the op has no CPU kernel.
const KernelEntry* find_kernel(std::string_view op);

}  // namespace shoal::detail::cpu
