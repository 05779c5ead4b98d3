#pragma once

#include <map>
#include <string>

#include "graph/graph.h"
#include "shoal/cancellation.h"

namespace shoal::detail {

/// Measures ops on one thread of the default device, on inputs of zeros, once for each op and shape.
class OpTimer {
 public:
  explicit OpTimer(WaitLimit limit) : limit_(std::move(limit)) {}

  /// Ops that it must not run, as they have effects or are large, count as a pass over their results.
  double seconds(const Graph& graph, const Node& node);

 private:
  WaitLimit limit_;
  std::map<std::string, double> known_;
};

}  // namespace shoal::detail
