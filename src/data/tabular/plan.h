#pragma once

// What a Preparation holds. A cell becomes one double, its *code*, and a code becomes one or more features.

#include <cmath>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "data/tabular/cells.h"

namespace shoal::detail {

/// The values that a column of categories is known to have.
class Categories {
 public:
  Categories() = default;
  explicit Categories(std::vector<std::string> names);

  [[nodiscard]] const std::vector<std::string>& names() const { return names_; }
  [[nodiscard]] bool has(std::string_view name) const { return by_name_.contains(name); }
  /// The name that is spelt so, or else the only one that differs as `key_of` allows.
  [[nodiscard]] std::optional<std::size_t> find(std::string_view cell, char decimal) const;
  /// Equal for "Male" and "male.", and for "1" and "1.0".
  static std::string key_of(std::string_view cell, char decimal);
  /// As it is written, except that a number gets a decimal point.
  static std::string name_of(std::string_view cell, char decimal);

 private:
  std::vector<std::string> names_;
  std::map<std::string, std::size_t, std::less<>> by_name_;
  /// Nothing for a key that several names have.
  std::map<std::string, std::optional<std::size_t>> by_key_;
};

struct ColumnPlan {
  enum class Kind : std::uint8_t { number, category, date, clock };
  /// The code of a category that training did not see. A missing value's is NaN.
  static constexpr double kUnseen = -1;

  /// See `TableFiles::key`.
  std::string name;
  Kind kind = Kind::number;
  /// Of the training rows. For a feature, wild values do not count.
  double mean = 0, deviation = 1;
  Categories categories{};
  /// Whether training saw missing values, and a date with a time of day. Each adds features.
  bool flags_missing = false, has_time = false;
  /// The range of the values that `mean` counts. Beyond it, a feature levels off.
  double lowest = -INFINITY, highest = INFINITY;
  /// Whether its one feature is the row of an embedding: 0 for an unseen category, then one for each
  /// category, and the last for a missing value.
  bool is_embedded = false;
  /// Whether the table had another column whose name differs only in case, spaces or underscores.
  bool has_twin = false;
  /// What training was told or found.
  Notation notation{};

  /// Nothing if the cell is not of this kind.
  [[nodiscard]] std::optional<double> code_of(std::string_view cell, const Notation& written) const;
  /// Why `code_of` gave nothing.
  [[nodiscard]] std::string complaint(std::string_view column, std::string_view cell) const;
  /// Whether the code lies so far outside the training rows that its feature has levelled off.
  [[nodiscard]] bool is_far(double code) const;
  [[nodiscard]] std::int64_t embedding_rows() const { return std::ssize(categories.names()) + 2; }
  [[nodiscard]] std::size_t width() const;
  /// Writes `width` features over zeros.
  void expand(double code, float* features) const;
};

struct TablePlan {
  /// Sorted by name, so that the order of a file's columns does not matter, with the embedded ones last. A
  /// joined plan has several such runs.
  std::vector<ColumnPlan> columns;
  /// A number for a regression, or else a category.
  ColumnPlan target{};
  std::int64_t commonest_class = 0;
  /// One per class with a mean of 1 over the training rows, or none.
  std::vector<double> class_weights{};
  std::string id{};
  /// What training was told.
  std::string encoding{};
  /// How many columns the table had, if it had no header.
  std::int64_t numbered_columns = 0;

  [[nodiscard]] bool classifies() const { return target.kind == ColumnPlan::Kind::category; }
  [[nodiscard]] std::size_t width() const;
  /// f32 [rows, width] from rows of `stride` codes, which begin with one per column.
  [[nodiscard]] Array features(std::span<const double> codes, std::size_t stride) const;
};

/// Whether JSON says how the table was written. The same table gives the same examples however it is saved,
/// so their fingerprint leaves that out.
enum class WithNotation : std::uint8_t { no, yes };
std::string plan_json(const TablePlan& plan, WithNotation with_notation);
/// Throws DataLoss if the text is not from `plan_json`.
TablePlan plan_from_json(std::string_view text);

}  // namespace shoal::detail
