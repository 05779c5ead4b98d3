#pragma once

#include <string>
#include <utility>

#include <fmt/core.h>

#include "shoal/error.h"

namespace shoal::detail {

/// Throws an error with a formatted message: what was asked, what is wrong and what to do.
template <class Exception = InvalidArgument, class... Arguments>
[[noreturn]] void fail(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  throw Exception(fmt::format(format, std::forward<Arguments>(arguments)...));
}

}  // namespace shoal::detail
