#pragma once

// How much work an op is, without running it.

#include "runtime/program.h"

namespace shoal::detail {

struct Cost {
  double flops = 0;
  /// Read and written.
  double bytes = 0;

  Cost& operator+=(const Cost& other) {
    flops += other.flops;
    bytes += other.bytes;
    return *this;
  }
};

// Nested graphs count as often as they run.
Cost cost_of(const Graph& graph, const Node& node);
Cost cost_of(const Step& step, const Backend& backend);

}  // namespace shoal::detail
