#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "io/csv.h"
#include "io/input_files.h"

namespace shoal::detail {

/// The records of a table's file as trimmed cells. With a space for the separator, any run of blanks is one.
class TableRecords {
 public:
  TableRecords(const InputFile& file, const std::string& encoding, char separator,
               SlowProgress* progress = nullptr);

  /// Before `first_line`, a quote is just a character.
  bool next(std::int64_t first_line = 0);
  /// For a record of spaces: takes each space for a separator, if that gives `count` cells.
  bool try_single_spaces(std::size_t count);

  [[nodiscard]] const std::vector<std::string_view>& cells() const { return splitter_.cells; }
  [[nodiscard]] bool is_empty() const;
  [[nodiscard]] bool starts_with_quote() const { return record_.starts_with('"'); }

  std::int64_t line = 0;
  /// What is wrong with the cell after `cells`, or empty.
  std::string_view problem;

 private:
  void split(std::string_view record, const CsvDialect& dialect);

  InputStream input_;
  CsvDialect dialect_;
  std::string record_;
  CsvCells splitter_;
  std::int64_t next_line_ = 1;
};

bool are_empty(std::span<const std::string_view> cells);

}  // namespace shoal::detail
