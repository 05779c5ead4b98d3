#include "data/tabular/table_records.h"

#include <algorithm>
#include <ranges>

#include "base/fail.h"
#include "data/tabular/cells.h"
#include "io/decoding.h"
#include "io/limits.h"

namespace shoal::detail {
namespace {

/// Whether two lone quotes, such as ditto marks, have made one cell of the whole rows between them.
bool joins_rows(std::string_view record, std::span<const std::string_view> cells, char separator) {
  if (record.find('\n') == std::string_view::npos) return false;
  const auto is_edge = [&](char letter) { return letter == separator || letter == '\n'; };
  const auto is_whole_row = [&](const auto& line) {
    return std::ranges::count(line, separator) + 1 == std::ssize(cells);
  };
  return std::ranges::all_of(std::views::split(record, '\n'), is_whole_row) &&
         std::ranges::any_of(cells, [&](std::string_view cell) {
           return cell.find('\n') != std::string_view::npos && is_edge(cell.front()) && is_edge(cell.back());
         });
}

InputStream refuse_other_formats(InputStream input) {
  const std::string_view start = input.peek(8);
  if (start.starts_with("PK\x03\x04") || start.starts_with("\xD0\xCF\x11\xE0"))
    fail("{} is a spreadsheet or a zip archive. Save the table as CSV.", input.name());
  if (start.starts_with("PAR1\x15")) fail("{} is a Parquet file. Save the table as CSV.", input.name());
  return input;
}

}  // namespace

bool are_empty(std::span<const std::string_view> cells) {
  return std::ranges::all_of(cells, &std::string_view::empty);
}

TableRecords::TableRecords(const InputFile& file, const std::string& encoding, char separator,
                           SlowProgress* progress)
    : input_(decode_text(refuse_other_formats(file.open(progress)), encoding)),
      dialect_{.separator = separator, .lenient = true, .aligned = separator == ' '} {}

void TableRecords::split(std::string_view record, const CsvDialect& dialect) {
  problem = splitter_.split(record, dialect, data::kMaxColumns + 1);
  if (problem.empty() && joins_rows(record, splitter_.cells, dialect.separator))
    problem = splitter_.split(record.substr(0, record.find('\n')), dialect);
  for (std::string_view& cell : splitter_.cells) cell = trim_cell(cell);
}

bool TableRecords::next(std::int64_t first_line) {
  line = next_line_;
  const std::string_view found = peek_record(
      input_, line < first_line ? CsvDialect{.quotes = false} : dialect_, data::kMaxRowBytes, line);
  if (found.empty()) return false;
  record_ = found;
  split(without_line_end(record_), dialect_);
  // After a stray quote, the next line is a better guess at the next row than where the quote ends.
  const std::string_view used =
      problem.empty() ? found : found.substr(0, std::min(found.find('\n'), found.size() - 1) + 1);
  next_line_ += count_line_ends(used);
  input_.consume(used.size());
  return true;
}

bool TableRecords::try_single_spaces(std::size_t count) {
  split(without_line_end(record_), {.separator = ' ', .lenient = true});
  if (problem.empty() && cells().size() == count) return true;
  split(without_line_end(record_), dialect_);
  return false;
}

bool TableRecords::is_empty() const { return problem.empty() && are_empty(cells()); }

}  // namespace shoal::detail
