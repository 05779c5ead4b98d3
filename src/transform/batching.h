#pragma once

// Vectorising graphs.

#include "ops/op.h"

namespace shoal::detail {

/// Replays `graph` for all instances at once. Collectives along `axis` become ordinary ops.
Batched batch(const Graph& graph, const Batched& inputs, const MapAxis& axis);

/// Which outputs `batch` would map, given which inputs are.
Mask mapped_outputs(const Graph& graph, const Mask& mapped, const MapAxis& axis);

/// The values, with the axis added in front of those that are `wanted` mapped and are not.
Arrays spread_to(const Batched& batched, const Mask& wanted, const MapAxis& axis);
Arrays spread_all(const Batched& batched, const MapAxis& axis);

/// Exchanges the first two axes of the flagged arrays.
Arrays swap_leading(Arrays arrays, const Mask& flagged);

Mask either(Mask a, const Mask& b);

}  // namespace shoal::detail
