#pragma once

#include <map>
#include <string>

#include "graph/graph.h"

namespace shoal::detail {

/// Measures ops on one thread of the default device, on inputs of zeros, once for each op and shape.
class OpTimer {
 public:
  /// Ops that it must not run, as they have effects, count as a pass over their results.
  double seconds(const Graph& graph, const Node& node);

 private:
  std::map<std::string, double> known_;
};

}  // namespace shoal::detail
