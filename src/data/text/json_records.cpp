#include "data/text/json_records.h"

#include <algorithm>

#include "base/fail.h"
#include "io/csv.h"
#include "io/limits.h"

namespace shoal::detail {
namespace {

/// Up to the brace that closes the first. All that is left if none does, for the parser to refuse.
std::string_view peek_object(InputStream& input, std::int64_t line) {
  std::int64_t depth = 0;
  bool is_quoted = false;
  std::string_view text = input.peek(1);
  for (std::size_t at = 0;; ++at) {
    if (std::cmp_greater(at, data::kMaxRecordBytes))
      fail("{}:{}: the object is longer than {} bytes. Check its braces.", input.name(), line,
           data::kMaxRecordBytes);
    if (at >= text.size()) text = input.peek(2 * at);
    if (at >= text.size()) return text;
    if (is_quoted && text[at] == '\\') {
      ++at;
    } else if (text[at] == '"') {
      is_quoted = !is_quoted;
    } else if (!is_quoted) {
      depth += text[at] == '{' ? 1 : text[at] == '}' ? -1 : 0;
      if (depth == 0) return text.substr(0, at + 1);
    }
  }
}

}  // namespace

std::string_view JsonRecords::peek(InputStream& input, std::int64_t line) {
  const auto refuse = [&](std::string_view cause) {
    fail("{}:{}: {}. Write one array of objects, or one object on each line.", input.name(), line, cause);
  };
  is_at_record_ = false;
  const std::string_view text = input.peek(1);
  if (text.empty()) {
    if (place_ == Place::before_element || place_ == Place::after_element) refuse("the array does not end");
    place_ = Place::start;
    return text;
  }
  if (const std::size_t blanks = std::min(text.find_first_not_of(" \t\n"), text.size()); blanks > 0)
    return text.substr(0, blanks);
  if (place_ == Place::in_lines || (place_ == Place::start && text.front() != '[')) {
    place_ = Place::in_lines;
    is_at_record_ = true;
    return peek_record(input, {.quotes = false}, data::kMaxRecordBytes, line);
  }
  if (place_ == Place::after_array) refuse("something follows the array");
  if (place_ == Place::before_element && text.front() == '{') {
    place_ = Place::after_element;
    is_at_record_ = true;
    return peek_object(input, line);
  }
  const bool goes_on = place_ == Place::start || (place_ == Place::after_element && text.front() == ',');
  if (!goes_on && text.front() != ']')
    refuse(place_ == Place::before_element ? "this element is no object" : "a comma is missing");
  place_ = goes_on ? Place::before_element : Place::after_array;
  return text.substr(0, 1);
}

}  // namespace shoal::detail
