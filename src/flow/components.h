#pragma once

// The types of elements, in attributes and in graphs.

#include <algorithm>

#include "base/fail.h"
#include "flow/runner.h"
#include "shoal/graph.h"

namespace shoal::detail {

inline constexpr std::int64_t kBytesCode = -1;

inline std::int64_t code_of(const data::ValueType& type) {
  return type == data::ValueType(data::kBytes) ? kBytesCode
                                               : static_cast<std::int64_t>(std::get<DType>(type));
}

inline DType dtype_from(std::int64_t code) {
  if (code < 0 || code > static_cast<std::int64_t>(DType::f64))
    fail("the graph is malformed: there is no dtype {}.", code);
  return static_cast<DType>(code);
}

inline data::ValueType value_type_of(std::int64_t code) {
  return code == kBytesCode ? data::ValueType(data::kBytes) : dtype_from(code);
}

inline Types types_of(const std::vector<flow::Component>& components) {
  Types types;
  for (const flow::Component& component : components)
    types.push_back(type_of(component.type, component.shape));
  return types;
}

inline void check_components(std::string_view caller, const std::vector<flow::Component>& components) {
  if (components.empty()) fail("{}: there are no components. Give the type and shape of each.", caller);
  for (const flow::Component& component : components) {
    if (std::ranges::any_of(component.shape, [](std::int64_t extent) { return extent < kUnknownExtent; }))
      fail("{}: a component has the shape {}. Use extents of 0 or more, or kUnknown.", caller,
           to_string(component.shape));
  }
}

}  // namespace shoal::detail
