#pragma once

#include <vector>

#include "shoal/models.h"

namespace shoal::detail {

/// A model's leaves where they stay while it generates, since each token would copy any that lie elsewhere.
struct PlacedWeights {
  /// On the first of `devices`. If they exceed its memory, they are cut by the family's tensor splits over as
  /// many devices as it takes. Throws OutOfMemory if all are too few.
  static PlacedWeights place(const models::Network& network, const std::vector<Device>& devices);

  Arrays leaves;
  /// For `jit`. Empty on a mesh, which the leaves name themselves.
  std::vector<Device> devices;
  /// What is left for keys and values.
  std::int64_t spare_bytes = 0;
};

}  // namespace shoal::detail
