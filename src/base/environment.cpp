#include "base/environment.h"

#include <charconv>
#include <cstdlib>

#include "base/fail.h"

namespace shoal::detail {

std::string environment(const char* variable) {
  const char* value = std::getenv(variable);
  return value == nullptr ? "" : value;
}

std::optional<int> environment_count(const char* variable, int least) {
  const std::string text = environment(variable);
  if (text.empty()) return std::nullopt;
  int count = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), count);
  if (error != std::errc() || end != text.data() + text.size() || count < least)
    fail("{} is \"{}\". Set it to a whole number of {} or more, or unset it.", variable, text, least);
  return count;
}

}  // namespace shoal::detail
