#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "runtime/kernel.h"

namespace shoal::detail {

/// What concatenate or pad does: it fills the output if need be, and copies each input to its place there.
struct Assembly {
  explicit Assembly(const KernelSpec& spec);

  /// The bits of one element.
  std::optional<std::uint64_t> filler;
  std::vector<Layout> places;
};

}  // namespace shoal::detail
