#include "graph/type.h"

#include <fmt/core.h>

#include "base/text.h"

namespace shoal::detail {

std::string to_string(const Type& type) {
  if (type.kind == Type::Kind::resource) return "resource";
  const auto extent_text = [](std::int64_t extent) {
    return extent == kUnknownExtent ? "?" : std::to_string(extent);
  };
  return fmt::format("{}[{}]{}", type.kind == Type::Kind::bytes ? "bytes" : name_of(type.dtype),
                     join(type.shape, extent_text, ","), type.weak ? "~" : "");
}

std::string to_string(const Types& types) {
  return join(types, [](const Type& type) { return to_string(type); });
}

}  // namespace shoal::detail
