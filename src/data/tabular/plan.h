#pragma once

// What a Preparation holds. A cell becomes one double, its *code*, and a code becomes one or more features.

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
  /// The name that is spelt so, or else the first that differs only as `key_of` allows.
  [[nodiscard]] std::optional<std::size_t> find(std::string_view cell, char decimal) const;
  /// Equal for "Male" and "male.", and for "1" and "1.0".
  static std::string key_of(std::string_view cell, char decimal);
  /// As it is written, except that a number gets a decimal point.
  static std::string name_of(std::string_view cell, char decimal);

 private:
  std::vector<std::string> names_;
  std::map<std::string, std::size_t, std::less<>> by_name_, by_key_;
};

struct ColumnPlan {
  enum class Kind : std::uint8_t { number, category, date };
  /// The code of a category that training did not see. A missing value's is NaN.
  static constexpr double kUnseen = -1;

  /// As `fold_text` gives it.
  std::string name;
  Kind kind = Kind::number;
  /// Of a number or a date in the training rows.
  double mean = 0, deviation = 1;
  Categories categories{};
  /// Whether training saw missing values, and a date with a time of day. Each adds features.
  bool flags_missing = false, has_time = false;

  /// Nothing if the cell is not of this kind.
  [[nodiscard]] std::optional<double> code_of(std::string_view cell, const Notation& notation) const;
  /// Why `code_of` gave nothing.
  [[nodiscard]] std::string complaint(std::string_view column, std::string_view cell) const;
  [[nodiscard]] std::size_t width() const;
  /// Writes `width` features over zeros.
  void expand(double code, float* features) const;
};

struct TablePlan {
  /// Sorted by name, so that the order of a file's columns does not matter. A joined plan has several such
  /// runs.
  std::vector<ColumnPlan> columns;
  /// A number for a regression, or else a category.
  ColumnPlan target{};
  std::int64_t commonest_class = 0;
  /// One per class with a mean of 1 over the training rows, or none.
  std::vector<double> class_weights{};
  std::string id{};

  [[nodiscard]] bool classifies() const { return target.kind == ColumnPlan::Kind::category; }
  [[nodiscard]] std::size_t width() const;
  /// f32 [rows, width] from rows of `stride` codes, which begin with one per column.
  [[nodiscard]] Array features(std::span<const double> codes, std::size_t stride) const;
};

}  // namespace shoal::detail
