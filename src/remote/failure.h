#pragma once

// Exceptions on the wire, with their classes.

#include <exception>

#include <session.pb.h>

namespace shoal::detail {

wire::Failure failure_of(const std::exception& error);
[[noreturn]] void throw_failure(const wire::Failure& failure);

}  // namespace shoal::detail
