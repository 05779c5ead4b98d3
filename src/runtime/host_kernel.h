#pragma once

#include "runtime/backend.h"

namespace shoal::detail {

/// Runs `work` on copies of the dense operands of `call`, which is on a device with memory of its own, and
/// copies the results back.
void run_through_host(const KernelCall& call, const KernelSpec& spec, std::size_t scratch_bytes,
                      FunctionRef<void(const KernelCall&)> work);

/// Lets a kernel that is written for the host's memory serve any back end.
KernelPtr host_kernel(KernelPtr kernel, const KernelSpec& spec, const Backend& backend);

}  // namespace shoal::detail
