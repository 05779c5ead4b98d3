#include "remote/failure.h"

#include <array>
#include <new>

#include "shoal/session.h"

namespace shoal::detail {
namespace {

struct ErrorClass {
  wire::Failure::Kind kind;
  bool (*includes)(const std::exception& error);
  void (*raise)(const std::string& message);
};

template <class Caught, class Thrown = Caught>
constexpr ErrorClass error_class(wire::Failure::Kind kind) {
  return {kind, [](const std::exception& error) { return dynamic_cast<const Caught*>(&error) != nullptr; },
          [](const std::string& message) { throw Thrown(message); }};
}

/// A class comes before its base.
constexpr std::array kClasses{error_class<DataLoss>(wire::Failure::DATA_LOSS),
                              error_class<InvalidArgument>(wire::Failure::INVALID_ARGUMENT),
                              error_class<IoError>(wire::Failure::IO),
                              error_class<OutOfMemory>(wire::Failure::OUT_OF_MEMORY),
                              error_class<std::bad_alloc, OutOfMemory>(wire::Failure::OUT_OF_MEMORY),
                              error_class<DeadlineExceeded>(wire::Failure::DEADLINE),
                              error_class<Cancelled>(wire::Failure::CANCELLED),
                              error_class<OutOfRange>(wire::Failure::OUT_OF_RANGE),
                              error_class<TaskLost>(wire::Failure::TASK_LOST)};

}  // namespace

wire::Failure failure_of(const std::exception& error) {
  wire::Failure failure;
  failure.set_message(error.what());
  for (const ErrorClass& known : kClasses) {
    if (failure.kind() == wire::Failure::OTHER && known.includes(error)) failure.set_kind(known.kind);
  }
  return failure;
}

void throw_failure(const wire::Failure& failure) {
  for (const ErrorClass& known : kClasses) {
    if (known.kind == failure.kind()) known.raise(failure.message());
  }
  throw Error(failure.message());
}

}  // namespace shoal::detail
