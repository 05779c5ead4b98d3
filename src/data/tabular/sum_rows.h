#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace shoal::detail {

/// Finds the rows that hold the sums of other rows, by their numbers alone: a total at the end or the start
/// of a file, or subtotals that account for all of it.
class SumRows {
 public:
  explicit SumRows(std::size_t columns) : file_(columns) {}

  /// `values` has NaN for each cell that is no number.
  void add(std::int64_t row, std::span<const double> values);
  void end_file();
  [[nodiscard]] const std::vector<std::int64_t>& found() const { return found_; }

 private:
  /// Of each column over some rows.
  class Sums {
   public:
    /// How many of a row's numbers that are not 0 equal these sums.
    struct Match {
      /// `above` ones also exceed each of their terms, and `evident` ones by far, which chance hardly gives.
      std::int64_t numbers = 0, equal = 0, above = 0, evident = 0;

      /// Other columns of a total may hold means.
      [[nodiscard]] bool is_evident() const { return evident > 0 && 3 * evident >= numbers; }
      /// In a column of 0 and 1, every second 1 is the sum of the rows since the last, and 2 that of 1 and 1.
      [[nodiscard]] bool is_telling() const { return evident > 0 || above > 1; }
      [[nodiscard]] bool is_whole() const { return equal > 0 && equal == numbers; }
    };

    explicit Sums(std::size_t columns) : columns_(columns) {}

    void add(std::span<const double> values);
    [[nodiscard]] Match match(std::span<const double> values) const;
    [[nodiscard]] std::int64_t rows() const { return rows_; }

   private:
    struct Column {
      double sum = 0, largest = 0;
    };
    std::vector<Column> columns_;
    std::int64_t rows_ = 0;
  };

  struct Row {
    std::int64_t number = 0;
    std::vector<double> values{};
  };

  struct FileState {
    explicit FileState(std::size_t width) : columns(width), between(width), group(width), groups(width) {}

    std::size_t columns;
    Row first{}, last{};
    /// The rows between those two, the rows since the last subtotal, and all that are no subtotal.
    Sums between, group, groups;
    std::vector<std::int64_t> subtotals{};
    /// How many of them, without the grand total, are unlikely to be chance.
    std::int64_t telling = 0;
  };

  FileState file_;
  std::vector<std::int64_t> found_;
};

}  // namespace shoal::detail
