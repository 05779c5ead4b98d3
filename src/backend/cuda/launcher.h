#pragma once

#include "runtime/program.h"

namespace shoal::detail::cuda {

/// Runs a program on a GPU. Each stretch of steps that needs no host becomes a CUDA graph, once it is asked
/// for a second time on the same memory.
std::shared_ptr<Launcher> make_launcher(const Program& program);

}  // namespace shoal::detail::cuda
