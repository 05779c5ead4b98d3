#pragma once

// Cutting a placed graph into what is compiled together.

#include <cstddef>
#include <vector>

#include "graph/flow.h"

namespace shoal::detail {

struct Region {
  /// The node whose results it gives. A host op stands alone.
  std::size_t root = 0;
  /// From `reads` to the root's outputs. Empty for a host op.
  Graph body{};
  ValueIds reads{};
  ValueIds after{};
  /// Whether it is worth handing to another thread.
  bool heavy = false;
};

/// In an order in which they can run. A light op joins the region of its only reader, if that is on its
/// device, which fuses chains and leaves branches independent. Constants and views are repeated wherever they
/// are read.
std::vector<Region> cut_into_regions(const Flow& flow);

}  // namespace shoal::detail
