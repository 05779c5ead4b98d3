#pragma once

#include <memory>

#include "runtime/communicator.h"

namespace shoal::detail {

class Links;

/// Communicators for ranks that are threads of this process, and so read each other's memory directly. With
/// `links`, they are one block in the grid `processes`; see `ProcessGroup::connect`.
std::unique_ptr<CommunicatorGroup> connect_threads(const Shape& block, Links* links = nullptr,
                                                   const Shape& processes = {});

}  // namespace shoal::detail
