#pragma once

// Cutting text into records, and CSV records into cells.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "io/stream.h"

namespace shoal::detail {

struct CsvDialect {
  char separator = ',';
  bool quotes = true;
  /// As spreadsheets read: spaces may surround a quoted cell, and a quote within a plain cell is a character.
  bool lenient = false;
  /// Whether cells stand between runs of spaces and tabs, whatever the separator.
  bool aligned = false;
};

/// The next record of `input` with its line end, not yet consumed; empty at the end. With `dialect.quotes`, a
/// line end within a quoted cell does not count. Throws, naming `line`, if it is longer than `most` bytes.
std::string_view peek_record(InputStream& input, const CsvDialect& dialect, std::int64_t most,
                             std::int64_t line);

std::int64_t count_line_ends(std::string_view text);

/// Without a final "\n", "\r\n" or "\r".
std::string_view without_line_end(std::string_view record);

/// The cells of one record. They point into it and into this object, until the next `split`.
class CsvCells {
 public:
  /// Stops after `most` cells. Returns what is wrong with cell `cells.size()`, or an empty text.
  std::string_view split(std::string_view record, const CsvDialect& dialect, std::size_t most = SIZE_MAX);

  std::vector<std::string_view> cells;

 private:
  /// Takes a quoted cell off the front of `rest`. False if its quote is never closed.
  bool take_quoted(std::string_view& rest);
  std::string_view split_aligned(std::string_view record, std::size_t most);

  std::string unescaped_;
};

/// Without the spaces and tabs around it.
inline std::string_view trim_blanks(std::string_view text) {
  while (!text.empty() && (text.front() == ' ' || text.front() == '\t')) text.remove_prefix(1);
  while (!text.empty() && (text.back() == ' ' || text.back() == '\t')) text.remove_suffix(1);
  return text;
}

/// A user's text for a message: in quotes, short, and with nothing that a terminal would obey.
std::string quote(std::string_view text);

}  // namespace shoal::detail
