#pragma once

// What the text of a cell or of a column's name means.

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shoal/tables.h"

namespace shoal::detail {

/// The cells that the user has declared to be missing values, or not to be.
class Markers {
 public:
  Markers() = default;
  Markers(std::vector<std::string> missing, std::vector<std::string> not_missing);

  /// Both sets, where `newer` decides on a cell that they disagree about.
  [[nodiscard]] Markers with(const Markers& newer) const;

  /// Whether it is declared missing, by its text or as a number by its value.
  [[nodiscard]] bool marks(std::string_view cell, char decimal) const;
  [[nodiscard]] bool spares(std::string_view cell) const;
  [[nodiscard]] const std::vector<std::string>& missing() const { return missing_; }
  [[nodiscard]] const std::vector<std::string>& not_missing() const { return not_missing_; }

 private:
  std::vector<std::string> missing_, not_missing_;
  std::vector<double> values_;
};

/// How one column of one table writes its values.
struct Notation {
  /// 0 where nothing has shown it.
  char decimal = 0;
  data::DateOrder date_order = data::DateOrder::unknown;
  Markers markers{};

  [[nodiscard]] char decimal_or_point() const { return decimal == 0 ? '.' : decimal; }
};

/// Without spaces of any kind around it.
std::string_view trim_cell(std::string_view text);

/// In lower case and one Unicode form, with one space for each run of spaces and underscores: what names are
/// matched by.
std::string fold_text(std::string_view text);

/// Folded and without spaces: "StudyName" and "study name" are one column, unless a file has both.
std::string without_spaces(std::string_view name);

/// Whether "id" is a whole word of it, as in "user_id" and "UserID", and not in "steroid" or "HighestBid".
bool has_word_id(std::string_view name);

/// Empty, or NA, N/A, null, NaN or the like.
bool is_missing(std::string_view cell);
/// Also "-", "?" and "None", which among words may be a value.
bool is_missing_number(std::string_view cell);

/// A finite number, perhaps with groups of thousands, a currency sign, a percent sign or an accountant's
/// minus.
std::optional<double> parse_number(std::string_view cell, char decimal);

/// Seconds since 1970 in UTC, which a time without a zone is taken for. With an unknown order, 01.02.2024 is
/// in February and 01/02/2024 is no date. A month, as in 2024-02, is its first day, and 20240201 is a date
/// too.
std::optional<double> parse_date(std::string_view cell, data::DateOrder order);
/// Seconds from midnight in UTC, of a time such as 17:05 or 5:05:30 PM.
std::optional<double> parse_clock(std::string_view cell);

}  // namespace shoal::detail
