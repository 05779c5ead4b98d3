#pragma once

#include <cstddef>
#include <memory>
#include <string_view>
#include <utility>

#include "runtime/kernel.h"

namespace shoal::detail::cpu {

/// How the CPU runs one op.
struct KernelEntry {
  std::string_view op;
  KernelPtr (*bind)(const KernelSpec& spec) = nullptr;
  /// Null accepts everything. Where it declines, the engine widens 16-bit floats or decomposes the op.
  bool (*supports)(const Attributes& attributes, const Types& inputs) = nullptr;
  /// Whether an input that is not dense can be read where it lies. Null or false has it copied first.
  bool (*reads_strided)(std::size_t input, const Layout& layout) = nullptr;
};

/// A kernel file registers its entries by defining objects of this type.
struct Registration {
  explicit Registration(const KernelEntry& entry);
};

/// Null if the op has no CPU kernel.
const KernelEntry* find_kernel(std::string_view op);

/// A `bind` for kernels that are constructed from the spec.
template <class ConcreteKernel>
KernelPtr bind_kernel(const KernelSpec& spec) {
  return std::make_unique<ConcreteKernel>(spec);
}

// Choices for `supports`, by the dtype of the first input.
bool only_f32(const Attributes& attributes, const Types& inputs);
bool not_half(const Attributes& attributes, const Types& inputs);

/// Aligned memory of the calling thread, for the length of one task. It grows once and is then reused.
std::byte* thread_scratch(std::size_t bytes);

}  // namespace shoal::detail::cpu
