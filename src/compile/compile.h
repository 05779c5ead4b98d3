#pragma once

#include <vector>

#include "runtime/program.h"

namespace shoal::detail {

/// `donated` flags the inputs whose memory outputs may take over; it may be empty.
Program compile(const Graph& graph, const Backend& backend, const std::vector<bool>& donated = {});

}  // namespace shoal::detail
