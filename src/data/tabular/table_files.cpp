#include "data/tabular/table_files.h"

#include <algorithm>
#include <utility>

#include "base/fail.h"
#include "base/text.h"
#include "data/tabular/cells.h"
#include "data/tabular/table_records.h"
#include "shoal/detail/wording.h"

namespace shoal::detail {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kNamesToList = 30;

}  // namespace

std::string TableRow::where() const { return fmt::format("{}:{}", file, line); }

void TableFiles::Oddity::add(const TableRow& row) {
  if (count++ == 0) first = row.where();
}

TableFiles::TableFiles(const Paths& paths, data::TableFormat format, const std::vector<std::string>& expected,
                       Rows rows)
    : name_(paths.name()), format_(std::move(format)), rows_(rows), progress_(format_.progress) {
  if (format_.separator == '"' || format_.separator == '\n')
    fail("a quote or a line end cannot separate cells.");
  if (format_.decimal != 0 && format_.decimal != '.' && format_.decimal != ',')
    fail("the decimal mark must be '.' or ','.");
  const auto tables_in = [&](const fs::path& folder) {
    std::vector<fs::path> tables;
    for (const fs::path& entry : entries_of(folder)) {
      if (!is_folder(entry) && (extension_of(entry) == ".csv" || extension_of(entry) == ".tsv")) {
        tables.push_back(entry);
      } else if (other_files_.count++ == 0) {
        other_files_.first = entry.string();
      }
    }
    return tables;
  };
  for (const fs::path& path : list_files(paths, tables_in)) {
    const InputFile file(path);
    match_columns(parts_.emplace_back(Part{file, find_header(file, format_, expected)}));
  }
  if (parts_.empty()) fail("{} holds no .csv or .tsv files. Name a table.", name_);
}

void TableFiles::match_columns(Part& part) {
  const TableHeader& header = part.header;
  const Part& first = parts_.front();
  const bool is_first = parts_.size() == 1;
  if (!is_first && !header.is_expected)
    fail("{} has none of the columns of {}. Give every file the header.", part.file.name(),
         first.file.name());
  if (format_.no_header && header.names.size() != first.header.names.size()) {
    fail("{} has {} columns, and {} has {}. Give all files the same.", part.file.name(), header.names.size(),
         first.file.name(), first.header.names.size());
  }
  std::map<std::string, int> folded;
  for (const std::string& name : header.names) ++folded[fold_text(name)];
  std::map<std::string, std::size_t> places;
  for (std::size_t place = 0; place < header.names.size(); ++place) {
    const std::string& name = header.names[place];
    if (fold_text(name).empty()) continue;
    const bool has_twin = folded.at(fold_text(name)) > 1;
    const auto [entry, is_new] = places.emplace(has_twin ? name : fold_text(name), place);
    // Without a name to go by, this may be a row of data, and its error is that the names are missing.
    if (!is_new && header.is_expected) {
      fail("{}:{}: columns {} and {} are both named {}. Rename one.", part.file.name(), header.line,
           entry->second + 1, place + 1, quote(name));
    }
    if (!is_first || !is_new) continue;
    if (has_twin) twins_.insert(columns_.size());
    positions_[entry->first] = columns_.size();
    columns_.push_back(name);
    keys_.push_back(entry->first);
  }
  for (std::size_t i = 0; i < keys_.size(); ++i) {
    if (!places.contains(keys_[i])) {
      fail("{}:{}: there is no column {}, which {} has. Give all files the same columns.", part.file.name(),
           header.line, quote(columns_[i]), first.file.name());
    }
    part.places.push_back(places[keys_[i]]);
  }
}

void TableFiles::number_like(std::int64_t count, const std::string& target) {
  if (std::ssize(columns_) == count) return;
  if (std::ssize(columns_) != count - 1) {
    fail("{} has {} columns, and the model was trained on {}. Give the same, with or without the target.",
         name_, columns_.size(), count);
  }
  positions_.clear();
  int number = 0;
  for (std::size_t column = 0; column < columns_.size(); ++column) {
    if (std::to_string(++number) == target) ++number;
    positions_[columns_[column] = keys_[column] = std::to_string(number)] = column;
  }
}

std::optional<std::size_t> TableFiles::find(std::string_view column) const {
  for (const std::string& key : {std::string(trim_cell(column)), fold_text(column)}) {
    if (const auto found = positions_.find(key); found != positions_.end()) return found->second;
  }
  const std::string joined = without_spaces(column);
  if (std::ranges::count(keys_, joined, without_spaces) != 1) return std::nullopt;
  return std::ranges::find(keys_, joined, without_spaces) - keys_.begin();
}

std::size_t TableFiles::require(std::string_view column, std::string_view role) const {
  if (const std::optional<std::size_t> found = find(column)) return *found;
  const std::string names = join(std::span(columns_).first(std::min(columns_.size(), kNamesToList)), quote) +
                            (columns_.size() > kNamesToList ? " and more" : "");
  const Part& first = parts_.front();
  if (column.empty())
    fail("{} is missing. Choose one of the columns of {}: {}.", role, first.file.name(), names);
  if (format_.no_header)
    fail("{}: there is no column {} for {}. Without a header, the columns are {}.", first.file.name(),
         quote(column), role, names);
  fail(
      "{}:{}: there is no column {} for {}. The columns are {}. If that is not the header, pass "
      "--header-line, "
      "--separator or --no-header.",
      first.file.name(), first.header.line, quote(column), role, names);
}

bool TableFiles::has_semicolons() const {
  return std::ranges::any_of(parts_, [](const Part& part) { return part.header.separator == ';'; });
}

void TableFiles::for_each_row(FunctionRef<void(const TableRow&)> visit) {
  empty_rows_ = short_rows_ = sum_rows_ = {};
  TableRow row{""};
  for (const Part& part : parts_) {
    row.file = part.file.name();
    read_rows(part, row, visit);
  }
}

void TableFiles::read_rows(const Part& part, TableRow& row, FunctionRef<void(const TableRow&)> visit) {
  const TableHeader& header = part.header;
  TableRecords records(part.file, format_.encoding, header.separator, &progress_);
  const std::span<const std::string> written_names =
      std::span(header.names).subspan(header.has_row_names ? 1 : 0);
  std::size_t usual = 0;
  // Spreadsheets end files with empty rows, so these count only once another row follows.
  std::int64_t empty_rows = 0;
  while (records.next(header.line)) {
    if (records.line <= header.line) continue;
    // `""` is how pandas writes a missing value in a table of one column.
    if (records.is_empty() && !(header.names.size() == 1 && records.starts_with_quote())) {
      empty_rows += records.cells().size() > 1 || header.names.size() == 1 ? 1 : 0;
      continue;
    }
    if (header.line > 0 && records.problem.empty() && std::ranges::equal(records.cells(), written_names))
      continue;
    for (; empty_rows > 0; --empty_rows) {
      row = {row.file, records.line - empty_rows, row.number + 1,
             std::vector<std::string_view>(columns_.size())};
      rows_ == Rows::all ? visit(row) : empty_rows_.add(row);
    }
    ++row.number;
    fill_row(part, records, usual, row);
    if (is_sum(row)) sum_rows_.add(row);
    if (rows_ == Rows::all || !is_sum(row)) visit(row);
  }
}

void TableFiles::fill_row(const Part& part, TableRecords& records, std::size_t& usual, TableRow& row) {
  const std::vector<std::string>& names = part.header.names;
  const std::vector<std::string_view>& cells = records.cells();
  const bool is_aligned = part.header.separator == ' ';
  if (part.header.has_single_spaces && records.problem.empty() && cells.size() < names.size())
    records.try_single_spaces(names.size());
  row.line = records.line;
  row.problem.clear();
  row.cells.clear();
  // Some programs end every row with a separator. A single row with a cell too many is damaged.
  const bool has_spare = cells.size() > names.size();
  if (usual == 0 && records.problem.empty() && cells.size() >= names.size() &&
      are_empty(std::span(cells).subspan(names.size())))
    usual = cells.size();
  if (!records.problem.empty()) {
    row.problem = fmt::format(
        "column {}: {}",
        cells.size() < names.size() ? quote(names[cells.size()]) : std::to_string(cells.size() + 1),
        records.problem);
  } else if (has_spare && (cells.size() != usual || !are_empty(std::span(cells).subspan(names.size())))) {
    row.problem = fmt::format(
        "the row goes on past column {}, as if a cell held a separator without quotes: it has {} cells, and "
        "the "
        "header {}",
        quote(names.back()), cells.size(), names.size());
  } else if (cells.size() < names.size() && (is_aligned || part.header.has_row_names)) {
    row.problem = fmt::format("the row has {} cells and the header {}, and nothing shows which are missing",
                              cells.size(), names.size());
  } else {
    for (const std::size_t place : part.places) row.cells.push_back(place < cells.size() ? cells[place] : "");
    if (cells.size() < names.size() && !names.back().empty()) short_rows_.add(row);
  }
}

std::string TableFiles::reject(const TableRow& row, std::string_view problem) const {
  if (!format_.skip_bad_rows) fail("{}: {}. Fix the row, or pass --skip-bad-rows.", row.where(), problem);
  return fmt::format("{}: {}", row.where(), problem);
}

std::vector<std::string> TableFiles::notes() const {
  std::vector<std::string> notes;
  if (parts_.size() > 1) notes.push_back(fmt::format("The table is in {} files.", parts_.size()));
  const auto titled = std::ranges::find_if(parts_, [](const Part& part) { return part.header.line > 1; });
  if (titled != parts_.end())
    notes.push_back(fmt::format("The header of {} is on line {}.", titled->file.name(), titled->header.line));
  const auto wider = std::ranges::find_if(parts_, [&](const Part& part) {
    return !part.places.empty() &&
           (std::ranges::max(part.places) >= part.places.size() || !part.header.names.back().empty()) &&
           part.header.names.size() > part.places.size();
  });
  if (wider != parts_.end()) {
    notes.push_back(fmt::format("{} has columns without a name, or not in every file; they are left out.",
                                wider->file.name()));
  }
  const auto tell = [&](const Oddity& oddity, std::string_view noun, std::string_view what) {
    if (oddity.count > 0)
      notes.push_back(
          fmt::format("{}: {}. The first is {}.", what, count_of(oddity.count, noun), oddity.first));
  };
  tell(other_files_, "name", "Passed over in the folder, as no .csv or .tsv file");
  tell(empty_rows_, "row", "Passed over as empty");
  tell(short_rows_, "row", "Shorter than the header, so that the last values are missing");
  tell(sum_rows_, "row",
       rows_ == Rows::all ? "Warning: these hold the sums of other rows"
                          : "Left out as the sums of other rows");
  return notes;
}

}  // namespace shoal::detail
