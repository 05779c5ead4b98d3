#pragma once

#include "comm/transport.h"

namespace shoal::detail {

/// MPI if SHOAL_TRANSPORT asks for it, and otherwise null. It loads the plug-in for the MPI that has started
/// this process, which is `rank` of `size`.
Transport* chosen_transport(int rank, int size);

}  // namespace shoal::detail
