#include "io/csv.h"

#include <algorithm>

#include <utf8.h>

#include "base/fail.h"
#include "base/text.h"

namespace shoal::detail {
namespace {

constexpr std::size_t kNone = std::string_view::npos;

bool is_padding(char letter, char separator) {
  return (letter == ' ' || letter == '\t') && letter != separator;
}

bool opens_cell(std::string_view text, std::size_t quote, char separator) {
  while (quote > 0 && is_padding(text[quote - 1], separator)) --quote;
  return quote == 0 || text[quote - 1] == separator;
}

/// The quote that ends a cell whose content starts at `from`.
std::size_t closing_quote(std::string_view text, std::size_t from) {
  std::size_t quote = text.find('"', from);
  while (quote != kNone && quote + 1 < text.size() && text[quote + 1] == '"')
    quote = text.find('"', quote + 2);
  return quote;
}

/// The "\n" that ends the first record.
std::size_t find_record_end(std::string_view text, const CsvDialect& dialect) {
  std::size_t end = text.find('\n');
  if (!dialect.quotes) return end;
  for (std::size_t at = 0; end != kNone; ++at) {
    at = text.substr(0, end).find('"', at);
    if (at == kNone) break;
    if (!opens_cell(text, at, dialect.separator)) continue;
    at = closing_quote(text, at + 1);
    if (at == kNone) return kNone;
    if (at > end) end = text.find('\n', at);
  }
  return end;
}

}  // namespace

std::string_view peek_record(InputStream& input, const CsvDialect& dialect, std::int64_t most,
                             std::int64_t line) {
  const auto limit = static_cast<std::size_t>(most);
  for (std::size_t wanted = 1;;) {
    const std::string_view text = input.peek(wanted);
    const std::size_t end = find_record_end(text, dialect);
    if (std::min(end, text.size()) > limit) {
      fail("{}:{}: the record is longer than the limit of {}. Check {}that this is a file of lines.",
           input.name(), line, format_bytes(limit),
           dialect.quotes ? "for a quote that is never closed, and " : "");
    }
    if (end != kNone) return text.substr(0, end + 1);
    if (text.size() < wanted) return text;
    // Short records ask for one byte more, so that all before a damaged part of the file come out.
    wanted = text.size() < InputStream::kChunk ? text.size() + 1 : std::min(2 * text.size(), limit + 1);
  }
}

std::int64_t count_line_ends(std::string_view text) {
  std::int64_t count = 0;
  // Several times as fast as std::count, which goes byte by byte.
  for (std::size_t at = text.find('\n'); at != kNone; at = text.find('\n', at + 1)) ++count;
  return count;
}

std::string_view without_line_end(std::string_view record) {
  if (record.ends_with('\n')) record.remove_suffix(1);
  if (record.ends_with('\r')) record.remove_suffix(1);
  return record;
}

bool CsvCells::take_quoted(std::string_view& rest) {
  const std::size_t close = closing_quote(rest, 1);
  if (close == kNone) return false;
  std::string_view cell = rest.substr(1, close - 1);
  if (cell.find('"') != kNone) {
    const std::size_t start = unescaped_.size();
    for (std::size_t i = 0; i < cell.size(); i += cell[i] == '"' ? 2 : 1) unescaped_.push_back(cell[i]);
    cell = std::string_view(unescaped_).substr(start);
  }
  cells.push_back(cell);
  rest.remove_prefix(close + 1);
  return true;
}

std::string_view CsvCells::split_aligned(std::string_view record, std::size_t most) {
  for (std::string_view rest = trim_blanks(record); !rest.empty() && cells.size() < most;
       rest = trim_blanks(rest)) {
    if (!rest.starts_with('"')) {
      rest.remove_prefix(cells.emplace_back(rest.substr(0, rest.find_first_of(" \t"))).size());
    } else if (!take_quoted(rest)) {
      return "a quote is never closed";
    }
  }
  return {};
}

std::string_view CsvCells::split(std::string_view record, const CsvDialect& dialect, std::size_t most) {
  cells.clear();
  unescaped_.clear();
  const char separator = dialect.separator;
  const bool has_quotes = dialect.quotes && record.find('"') != kNone;
  const bool stray_line_end = !dialect.lenient && (record.find('\n') != kNone || record.find('\r') != kNone);
  // The views of earlier cells must survive the later ones.
  if (has_quotes) unescaped_.reserve(record.size());
  if (dialect.aligned) return split_aligned(record, most);
  const auto skip_padding = [&](std::string_view text) {
    while (dialect.lenient && !text.empty() && is_padding(text.front(), separator)) text.remove_prefix(1);
    return text;
  };
  for (std::string_view rest = record; cells.size() < most; rest.remove_prefix(1)) {
    if (has_quotes && skip_padding(rest).starts_with('"')) {
      rest = skip_padding(rest);
      if (!take_quoted(rest)) return "a quote is never closed";
      rest = skip_padding(rest);
      if (!rest.empty() && rest.front() != separator) {
        cells.pop_back();
        return "text follows a closing quote; a quote within a quoted cell must be doubled";
      }
    } else {
      const std::string_view cell = rest.substr(0, rest.find(separator));
      if (has_quotes && !dialect.lenient && cell.find('"') != kNone) return "an unquoted cell holds a quote";
      if (stray_line_end && cell.find_first_of("\r\n") != kNone) return "an unquoted cell holds a line end";
      cells.emplace_back(cell.data(), cell.size());
      rest.remove_prefix(cell.size());
    }
    if (rest.empty()) break;
  }
  return {};
}

std::string quote(std::string_view text) {
  constexpr std::size_t kLongest = 60;
  const std::string_view start = text.substr(0, kLongest);
  std::string valid;
  // The space ends a character that was cut in two, which the library would throw for.
  const std::string padded = std::string(start) + ' ';
  utf8::replace_invalid(padded.begin(), padded.end(), std::back_inserter(valid));
  valid.pop_back();
  std::ranges::replace_if(valid, [](unsigned char byte) { return byte < ' ' || byte == 0x7f; }, '?');
  return fmt::format("\"{}{}\"", valid, text.size() > kLongest ? "..." : "");
}

}  // namespace shoal::detail
