#pragma once

// Reverse-mode differentiation of graphs.

#include <cstddef>
#include <vector>

#include "ops/op.h"

namespace shoal::detail {

/// By value: whether it is on a differentiable path from a wanted input to a seeded output.
Mask active_values(const Graph& graph, const Activity& activity);

/// Replays `graph` and keeps what its pullback needs.
Linearization linearize(const Graph& graph, const Arrays& inputs, const Activity& activity);

Mask floating(const Types& types);
/// `arrays`, with zeros in place of undefined ones, in the dtypes and weakness of `types`.
Arrays filled(Arrays arrays, const Types& types);

/// The two passes as graphs of their own, for loops, branches and other devices.
struct SplitVjp {
  SplitVjp(const Graph& graph, const Activity& activity);

  /// Picks the residuals from the forward graph's inputs and from the outputs that follow the original ones.
  [[nodiscard]] Arrays residuals(const Arrays& inputs, const Arrays& saved) const;

  /// From the inputs to the outputs, then the saved values.
  GraphPtr forward;
  /// From the seeded cotangents, then the residuals, to the wanted cotangents.
  GraphPtr backward;
  /// Each residual's index among the inputs followed by the saved values.
  std::vector<std::size_t> sources;
};

}  // namespace shoal::detail
