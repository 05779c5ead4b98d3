#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace shoal::detail {

/// "512 B", "1.5 MiB".
std::string format_bytes(std::size_t bytes);

/// Moves every line two spaces to the right.
std::string indent(std::string_view lines);

/// The text of each item, with `separator` between them.
template <class Range, class ToText>
std::string join(const Range& items, const ToText& to_text, std::string_view separator = ", ") {
  std::string text;
  std::string_view before;
  for (const auto& item : items) {
    text.append(before).append(to_text(item));
    before = separator;
  }
  return text;
}

}  // namespace shoal::detail
