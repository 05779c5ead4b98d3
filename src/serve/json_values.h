#pragma once

// What the readers of requests and the writers of answers share.

#include <string>

#include "io/csv.h"
#include "io/json.h"

namespace shoal::detail {

/// For an error that says what was sent.
inline std::string kind_of(const nlohmann::json& value) {
  if (value.is_array()) return fmt::format("a list of {}", value.size());
  if (value.is_string()) return "the text " + quote(value.get_ref<const std::string&>());
  return value.is_object() ? "an object" : value.dump();
}

/// Names and requests may hold bytes that are not UTF-8.
inline std::string text_of(const nlohmann::ordered_json& value) {
  return value.dump(-1, ' ', false, nlohmann::ordered_json::error_handler_t::replace);
}

}  // namespace shoal::detail
