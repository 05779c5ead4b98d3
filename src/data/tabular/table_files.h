#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "base/function_ref.h"
#include "data/tabular/header.h"

namespace shoal::detail {

class TableRecords;

struct TableRow {
  std::string_view file;
  std::int64_t line = 0;
  /// Over all files. It is the same in every pass.
  std::int64_t number = 0;
  /// One per column of the table, trimmed.
  std::vector<std::string_view> cells{};
  /// Why the row cannot be cut into those cells. Empty if it can.
  std::string problem{};

  [[nodiscard]] std::string where() const;
};

/// One table in one or more files, each with its own separator and order of columns.
class TableFiles {
 public:
  /// Training takes only examples. A prediction is due for every row, also one of sums or of empty cells.
  enum class Rows : std::uint8_t { examples, all };

  /// See `find_header` for `expected`.
  TableFiles(const Paths& paths, data::TableFormat format, const std::vector<std::string>& expected,
             Rows rows = Rows::examples);

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] const data::TableFormat& format() const { return format_; }
  /// As the first file writes them. Columns without a name are not part of the table.
  [[nodiscard]] const std::vector<std::string>& columns() const { return columns_; }
  /// The column's name as `fold_text` gives it, or as it is written if only that tells it from a twin.
  [[nodiscard]] const std::string& key(std::size_t column) const { return keys_[column]; }
  [[nodiscard]] bool has_twin(std::size_t column) const { return twins_.contains(column); }
  [[nodiscard]] std::optional<std::size_t> find(std::string_view column) const;
  /// The error lists the columns, and says that this one is wanted as `role`.
  [[nodiscard]] std::size_t require(std::string_view column, std::string_view role) const;
  [[nodiscard]] bool has_semicolons() const;

  /// For files without a header: numbers the columns as those of a table of `count`, which may have had the
  /// column `target` besides.
  void number_like(std::int64_t count, const std::string& target);
  /// Takes the rows with these numbers for sums of others.
  void mark_sums(const std::vector<std::int64_t>& rows) { sums_.insert(rows.begin(), rows.end()); }
  [[nodiscard]] bool is_sum(const TableRow& row) const { return sums_.contains(row.number); }

  /// Passes over blank lines and repeated headers.
  void for_each_row(FunctionRef<void(const TableRow&)> visit);

  /// Throws, or returns the message if bad rows are to be skipped.
  std::string reject(const TableRow& row, std::string_view problem) const;

  /// What was unusual about the files in the last pass.
  [[nodiscard]] std::vector<std::string> notes() const;

 private:
  struct Part {
    InputFile file;
    TableHeader header;
    /// Where each of the table's columns is among the cells.
    std::vector<std::size_t> places{};
  };
  /// Rows of one unusual kind.
  struct Oddity {
    std::int64_t count = 0;
    std::string first{};

    void add(const TableRow& row);
  };

  void match_columns(Part& part);
  void read_rows(const Part& part, TableRow& row, FunctionRef<void(const TableRow&)> visit);
  /// `usual` is the count of cells in the first row that fits, or 0 before that.
  void fill_row(const Part& part, TableRecords& records, std::size_t& usual, TableRow& row);

  std::string name_;
  data::TableFormat format_;
  Rows rows_;
  SlowProgress progress_;
  std::vector<Part> parts_;
  std::vector<std::string> columns_, keys_;
  std::set<std::size_t> twins_;
  std::map<std::string, std::size_t, std::less<>> positions_;
  std::set<std::int64_t> sums_;
  Oddity other_files_, empty_rows_, short_rows_, sum_rows_;
};

}  // namespace shoal::detail
