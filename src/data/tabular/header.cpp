#include "data/tabular/header.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "base/fail.h"
#include "data/tabular/cells.h"
#include "data/tabular/table_records.h"
#include "io/limits.h"

namespace shoal::detail {
namespace {

using data::TableFormat;

constexpr std::int64_t kLinesToFindHeader = 100;
/// For a table of one column: the unit separator, which no text has.
constexpr char kNoSeparator = '\x1f';

/// Counts of a row's cells, in order of importance.
struct CellCounts {
  std::int64_t expected = 0, words = 0, filled = 0;
  auto operator<=>(const CellCounts&) const = default;
};

CellCounts likeness_to_header(std::span<const std::string_view> cells, const std::set<std::string>& wanted) {
  // The first cell always counts, since the index column of a header has no name.
  CellCounts likeness{0, 1, 1};
  const auto is_letter = [](unsigned char byte) { return byte >= 'A'; };
  for (std::size_t i = 0; i < cells.size(); ++i) {
    if (cells[i].empty()) continue;
    likeness.expected += wanted.contains(without_spaces(cells[i])) ? 1 : 0;
    likeness.words += i > 0 && std::ranges::any_of(cells[i], is_letter) ? 1 : 0;
    likeness.filled += i > 0 ? 1 : 0;
  }
  return likeness;
}

TableHeader likeliest_header(const InputFile& file, const TableFormat& format, std::string_view separators,
                             const std::set<std::string>& wanted) {
  TableHeader header;
  CellCounts best{};
  for (const char separator : separators) {
    TableRecords records(file, format.encoding, separator);
    while (records.next(format.header_line) &&
           records.line <= (format.header_line > 0 ? format.header_line : kLinesToFindHeader)) {
      const std::vector<std::string_view>& cells = records.cells();
      if (records.line < format.header_line || !records.problem.empty() || records.is_empty()) continue;
      const CellCounts score = likeness_to_header(cells, wanted);
      // Below a header, a row that names as many columns and is no wider is data with such a label.
      const bool is_data = separator == header.separator && best.expected > 0 &&
                           score.expected == best.expected && score.filled <= best.filled;
      if (score <= best || is_data) continue;
      best = score;
      header = {cells.size() == 1 && format.separator == 0 ? kNoSeparator : separator,
                records.line,
                {cells.begin(), cells.end()},
                score.expected > 0};
    }
  }
  return header;
}

/// Whether `holds` for each of the first readable rows after `line`, of which there has to be one.
bool first_rows_all(const InputFile& file, const TableFormat& format, char separator, std::int64_t line,
                    FunctionRef<bool(TableRecords&)> holds) {
  TableRecords records(file, format.encoding, separator);
  bool has_rows = false;
  while (records.next(line) && records.line <= line + kLinesToFindHeader) {
    if (records.line <= line || !records.problem.empty() || records.is_empty()) continue;
    if (!holds(records)) return false;
    has_rows = true;
  }
  return has_rows;
}

bool has_row_names(const InputFile& file, const TableFormat& format, const TableHeader& header) {
  std::set<std::string> names;
  return first_rows_all(file, format, header.separator, header.line, [&](const TableRecords& row) {
    const std::vector<std::string_view>& cells = row.cells();
    // A decimal comma, or a space within a value, gives every row one more cell too.
    const bool is_name =
        row.starts_with_quote() ||
        (header.separator == ' ' ? cells.front().find_first_not_of("0123456789") == std::string_view::npos
                                 : header.separator != ',');
    return cells.size() == header.names.size() + 1 && !cells.back().empty() && is_name &&
           names.emplace(cells.front()).second;
  });
}

/// Numbers that count up, such as pandas' 0, 1, 2 or a run of years, are names. So are those of a model's
/// columns.
bool looks_like_data(const InputFile& file, const TableFormat& format, const TableHeader& header,
                     const std::set<std::string>& wanted) {
  const auto is_wanted = [&](const std::string& name) { return wanted.contains(without_spaces(name)); };
  if (wanted.size() > 1 && std::ranges::count_if(header.names, is_wanted) >= std::ssize(wanted)) return false;
  std::vector<double> numbers;
  bool wants_a_number = false;
  for (const std::string& name : header.names) {
    const std::optional<double> point = parse_number(name, '.');
    const std::optional<double> number = point ? point : parse_number(name, ',');
    if (number) numbers.push_back(*number);
    wants_a_number = wants_a_number || (number && is_wanted(name));
  }
  const auto is_jump = [](double before, double after) { return after != before + 1; };
  if ((numbers.size() > 1 || !wants_a_number) &&
      std::ranges::adjacent_find(numbers, is_jump) == numbers.end() &&
      std::ranges::all_of(numbers, [](double number) { return number == std::floor(number); }))
    return false;
  if (std::ssize(numbers) == std::ssize(header.names) - std::ranges::count(header.names, "")) return true;
  // A label recurs in its column, and a name does not.
  const auto label =
      static_cast<std::size_t>(std::ranges::find_if(header.names, is_wanted) - header.names.begin());
  bool recurs = false;
  first_rows_all(file, format, header.separator, header.line, [&](const TableRecords& row) {
    recurs = label < std::min(row.cells().size(), header.names.size()) &&
             row.cells()[label] == header.names[label] && !std::ranges::equal(row.cells(), header.names);
    return !recurs;
  });
  return recurs;
}

TableHeader numbered_columns(const InputFile& file, const TableFormat& format) {
  TableHeader header{format.separator != 0 ? format.separator : kNoSeparator, 0, {}, /*is_expected=*/true};
  // The later ones also stand within the cells of files that the earlier ones separate.
  for (const char separator : std::string_view(format.separator != 0 ? "" : "\t;|, ")) {
    if (!first_rows_all(file, format, separator, 0,
                        [](const TableRecords& row) { return row.cells().size() > 1; }))
      continue;
    header.separator = separator;
    break;
  }
  first_rows_all(file, format, header.separator, 0, [&](const TableRecords& row) {
    while (header.names.size() < row.cells().size())
      header.names.push_back(std::to_string(header.names.size() + 1));
    return false;
  });
  if (header.names.empty()) fail("{} has no rows. Pass a table with data.", file.name());
  return header;
}

TableHeader named_columns(const InputFile& file, const TableFormat& format,
                          const std::vector<std::string>& expected) {
  std::set<std::string> wanted;
  for (const std::string& name : expected) wanted.insert(without_spaces(name));
  TableHeader header =
      likeliest_header(file, format, format.separator != 0 ? std::string{format.separator} : ",;\t|", wanted);
  // Any title is cut at its spaces, so those are tried last.
  if (!header.is_expected && format.separator == 0) {
    TableHeader aligned = likeliest_header(file, format, " ", wanted);
    const auto is_as_wide = [&](const TableRecords& row) {
      return row.cells().size() >= aligned.names.size();
    };
    if (aligned.is_expected &&
        (header.names.size() <= 1 || first_rows_all(file, format, ' ', aligned.line, is_as_wide)))
      header = std::move(aligned);
  }
  if (header.names.empty()) {
    fail("{}: there is no header {} {}. Pass a table whose first row names its columns.", file.name(),
         format.header_line > 0 ? "on line" : "in the lines up to",
         format.header_line > 0 ? format.header_line : kLinesToFindHeader);
  }
  if (format.header_line == 0 && looks_like_data(file, format, header, wanted)) {
    fail(
        "{0}:{1}: this row looks like data, and not like the names of columns. Pass --no-header to number "
        "the "
        "columns from 1, or --header-line {1} if these are their names.",
        file.name(), header.line);
  }
  header.has_row_names = has_row_names(file, format, header);
  if (header.has_row_names) header.names.emplace(header.names.begin());
  return header;
}

}  // namespace

TableHeader find_header(const InputFile& file, const TableFormat& format,
                        const std::vector<std::string>& expected) {
  if (format.no_header && format.header_line > 0) fail("--no-header excludes --header-line. Keep one.");
  TableHeader header =
      format.no_header ? numbered_columns(file, format) : named_columns(file, format, expected);
  header.has_single_spaces =
      header.separator == ' ' &&
      first_rows_all(file, format, ' ', std::max<std::int64_t>(header.line - 1, 0),
                     [&](TableRecords& row) { return row.try_single_spaces(header.names.size()); });
  if (std::ssize(header.names) > data::kMaxColumns) {
    fail("{}:{}: there are more than the limit of {} columns. Save such data as .npz.", file.name(),
         std::max<std::int64_t>(header.line, 1), data::kMaxColumns);
  }
  return header;
}

}  // namespace shoal::detail
