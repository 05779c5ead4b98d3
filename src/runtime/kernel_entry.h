#pragma once

#include <cstddef>
#include <memory>
#include <string_view>

#include "runtime/kernel.h"

namespace shoal::detail {

/// How a back end runs one op.
struct KernelEntry {
  std::string_view op;
  KernelPtr (*bind)(const KernelSpec& spec) = nullptr;
  /// Null accepts everything. Where it declines, the engine widens 16-bit floats or decomposes the op.
  bool (*supports)(const Attributes& attributes, const Types& inputs) = nullptr;
  /// Whether an input that is not dense can be read where it lies. Null or false has it copied first.
  bool (*reads_strided)(std::size_t input, const Layout& layout) = nullptr;
};

/// A `bind` for kernels that are constructed from the spec.
template <class ConcreteKernel>
KernelPtr bind_kernel(const KernelSpec& spec) {
  return std::make_unique<ConcreteKernel>(spec);
}

// Choices for `supports`, by the dtype of the first input.
bool only_f32(const Attributes& attributes, const Types& inputs);
bool not_half(const Attributes& attributes, const Types& inputs);
/// For reductions.
bool over_adjacent_axes(const Attributes& attributes, const Types& inputs);

}  // namespace shoal::detail
