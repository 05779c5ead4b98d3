#pragma once

#include <memory>

#include "runtime/communicator.h"

namespace shoal::detail {

class Links;

/// Communicators for ranks that are threads of this process, and so read each other's memory directly. With
/// `links`, the first axis goes on in the processes at their other ends.
std::unique_ptr<CommunicatorGroup> connect_threads(const Shape& mesh, Links* links = nullptr);

}  // namespace shoal::detail
