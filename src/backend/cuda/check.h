#pragma once

#include <string_view>

#include <cuda.h>

namespace shoal::detail::cuda {

/// Throws an Error that names `call` unless it succeeded.
void check(CUresult result, std::string_view call);

/// The same for destructors: it writes to stderr. A driver that has shut down has freed everything.
void check_quietly(CUresult result, std::string_view call) noexcept;

}  // namespace shoal::detail::cuda
