#pragma once

// The first pass over a table: what its columns look like.

#include <cstdint>
#include <string>
#include <vector>

#include "data/tabular/plan.h"
#include "data/tabular/table_files.h"

namespace shoal::detail {

/// Counts cells that can be read in either of two ways, such as with a decimal point or a decimal comma.
struct Readings {
  std::int64_t only_first = 0, only_second = 0;
  /// Those that both ways give the same value for, and those that they do not.
  std::int64_t agreeing = 0, ambiguous = 0;
  /// Where the first ambiguous one is, and its text.
  std::string where{}, example{};

  /// Returns whether either way could read it.
  bool add(std::optional<double> first, std::optional<double> second, const TableRow& row,
           std::string_view cell);
  [[nodiscard]] std::int64_t readable() const { return only_first + only_second + agreeing + ambiguous; }
};

/// Counts distinct values: exactly up to `most`, and beyond that from how close the `most` smallest hashes
/// lie, with an error of about one in the root of `most`.
struct DistinctCounter {
  std::size_t most;
  /// Sorted.
  std::vector<std::uint64_t> smallest{};
  std::int64_t cells = 0;

  void add(std::size_t hash);
  [[nodiscard]] std::int64_t distinct() const;
  [[nodiscard]] double share() const {
    return cells == 0 ? 0 : static_cast<double>(distinct()) / static_cast<double>(cells);
  }
};

struct ColumnSurvey {
  /// Cells that are not missing, and those among them that would be missing in a column of numbers.
  std::int64_t filled = 0, placeholders = 0;
  /// With a point and with a comma; with the day and with the month first; and times of day, in one way.
  Readings numbers{}, dates{}, clocks{};
  /// The dates that can begin with the year, and those among them that are like 21-03-04.
  std::int64_t year_first_dates = 0, short_dashed_dates = 0;
  /// The ambiguous dates that are like 01.02.2024, and the numbers that are like 20240201.
  std::int64_t dotted_dates = 0, compact_dates = 0;
  /// The dates that are like 2012-11, and the texts that have only digits and the marks of dates and times.
  std::int64_t months = 0, lookalikes = 0;
  DistinctCounter values{64}, texts{4096};
  /// Of the cells that are text.
  std::int64_t words = 0, with_units = 0;
  std::string first_text{};
  /// `numbers_rows` says that the numbers count up from 0 or 1.
  bool all_whole = true, numbers_rows = true, zero_padded = false;
  double last_number = 0;

  /// Gives the cell's number with a decimal point and with a decimal comma, or NaN for each that it has not.
  std::pair<double, double> add(std::string_view cell, const TableRow& row, const Markers& markers);
  /// Returns whether it is one.
  bool add_date(std::string_view cell, const TableRow& row);
  [[nodiscard]] bool is_mostly(const Readings& kind) const;
};

class Survey {
 public:
  /// Looks at the `wanted` columns alone, and tells `table` which of its rows are sums of others.
  Survey(TableFiles& table, std::vector<std::size_t> wanted, const Markers& markers);

  [[nodiscard]] std::int64_t rows() const { return rows_; }
  [[nodiscard]] const ColumnSurvey& operator[](std::size_t column) const { return columns_[column]; }
  /// The flags decide, then what the table shows, and then what `trained` remembers, if that is not null.
  /// Throws, naming the flag that settles it, if all leave it open.
  [[nodiscard]] Notation notation_of(std::size_t column, ColumnPlan::Kind kind,
                                     const ColumnPlan* trained) const;

 private:
  /// Gives the rows of sums.
  std::vector<std::int64_t> scan(TableFiles& table, const std::vector<std::size_t>& wanted,
                                 const Markers& markers);
  [[nodiscard]] char decimal_of(std::size_t column, const ColumnPlan* trained) const;
  [[nodiscard]] data::DateOrder date_order_of(std::size_t column, data::DateOrder known) const;

  const TableFiles& table_;
  std::int64_t rows_ = 0;
  std::vector<ColumnSurvey> columns_;
  /// Over all columns: by how many cells the first way leads.
  std::int64_t lead_of_point_ = 0, lead_of_day_ = 0;
};

}  // namespace shoal::detail
