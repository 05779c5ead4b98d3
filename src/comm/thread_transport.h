#pragma once

#include <memory>

#include "runtime/communicator.h"

namespace shoal::detail {

/// Communicators for ranks that are threads of this process, and so read each other's memory directly.
std::unique_ptr<CommunicatorGroup> connect_threads(const Shape& mesh);

}  // namespace shoal::detail
