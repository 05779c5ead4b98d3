#pragma once

// Graphs on the wire.

#include <cstdint>

#include <session.pb.h>

#include "flow/runner.h"

namespace shoal::detail {

/// Of wire::Graph, and of the calls around it.
inline constexpr std::uint32_t kGraphVersion = 1;
inline constexpr std::uint32_t kProtocolVersion = 1;

struct GraphLimits {
  std::int64_t ops;
  std::int64_t bytes;
};

/// Appends the constants' elements to `blobs`, without copying them.
wire::Graph encode(const Flow& flow, Values& blobs);
/// Throws InvalidArgument unless the graph is well formed and within `limits`. It trusts nothing. Whoever
/// runs the graph, or a part of it, has to call `check_memory` on that.
Flow decode(const wire::Graph& message, const Values& blobs, const GraphLimits& limits);

void encode(const Type& type, wire::Type& message);
Type decode(const wire::Type& message);

}  // namespace shoal::detail
