#pragma once

// Memory for kernels that is no part of a program's plan. It is aligned, grows once and is then reused.

#include <cstddef>

namespace shoal::detail::cpu {

/// Of the calling thread, for the length of one task.
std::byte* thread_scratch(std::size_t bytes);

/// For all tasks of the kernel that the calling thread runs. It serves needs that follow the size of the
/// team, which a plan does not know.
std::byte* team_scratch(std::size_t bytes);

}  // namespace shoal::detail::cpu
