#include <cstring>
#include <exception>

#include "bindings.h"

namespace shoal::python {
namespace {

/// The name of the class in shoal.errors. Derived classes come before their bases.
const char* class_name(const Error& error) {
  if (dynamic_cast<const DataLoss*>(&error) != nullptr) return "DataLoss";
  if (dynamic_cast<const InvalidArgument*>(&error) != nullptr) return "InvalidArgument";
  if (dynamic_cast<const IoError*>(&error) != nullptr) return "IoError";
  if (dynamic_cast<const OutOfMemory*>(&error) != nullptr) return "OutOfMemory";
  if (dynamic_cast<const DeadlineExceeded*>(&error) != nullptr) return "DeadlineExceeded";
  if (dynamic_cast<const Cancelled*>(&error) != nullptr) return "Cancelled";
  if (dynamic_cast<const Diverged*>(&error) != nullptr) return "Diverged";
  if (dynamic_cast<const OutOfRange*>(&error) != nullptr) return "OutOfRange";
  if (dynamic_cast<const WorkerLost*>(&error) != nullptr) return "WorkerLost";
  if (dynamic_cast<const TaskLost*>(&error) != nullptr) return "TaskLost";
  return "Error";
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    // A message may quote bytes of a file that are no UTF-8.
    const nb::bytes message(error.what(), std::strlen(error.what()));
    const nb::object raised =
        nb::module_::import_("shoal.errors").attr("from_engine")(class_name(error), message);
    PyErr_SetObject(raised.type().ptr(), raised.ptr());
  }
}

}  // namespace

void bind_errors() { nb::register_exception_translator(translate); }

}  // namespace shoal::python
