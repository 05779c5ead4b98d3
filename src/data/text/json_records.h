#pragma once

#include <cstdint>
#include <string_view>

#include "io/stream.h"

namespace shoal::detail {

/// Finds the records of JSON Lines, or of a file that is one JSON array, without holding more than one.
class JsonRecords {
 public:
  /// The next record, or what lies between two. Nothing at the end of the file, after which another may
  /// follow. `line` is for errors.
  std::string_view peek(InputStream& input, std::int64_t line);
  /// Whether the last `peek` gave a record.
  [[nodiscard]] bool is_at_record() const { return is_at_record_; }

 private:
  enum class Place : std::uint8_t { start, in_lines, before_element, after_element, after_array };

  Place place_ = Place::start;
  bool is_at_record_ = false;
};

}  // namespace shoal::detail
