#pragma once

#include "runtime/communicator.h"
#include "runtime/kernel.h"

namespace shoal::detail::cuda {

/// Over NCCL if every member has a card of its own. NCCL refuses two on one card, so those copy from each
/// other if they are of one process, and otherwise go through their hosts.
void run_collective(const Collective& collective, const KernelSpec& spec, const KernelCall& call);

}  // namespace shoal::detail::cuda
