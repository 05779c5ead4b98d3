#pragma once

#include <string>

namespace shoal::detail::cuda {

/// The machine code for CUDA C++ `source`, from NVRTC or from the user's cache. Any number of threads and
/// processes may ask at once.
std::string machine_code(const std::string& source, int architecture);

}  // namespace shoal::detail::cuda
