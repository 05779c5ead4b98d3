#pragma once

// What the text of a cell or of a column's name means.

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "shoal/tables.h"

namespace shoal::detail {

/// How one column of one table writes numbers and dates.
struct Notation {
  char decimal = '.';
  data::DateOrder date_order = data::DateOrder::unknown;
  std::span<const std::string> not_missing{};
};

/// Without spaces of any kind around it.
std::string_view trim_cell(std::string_view text);

/// In lower case and one Unicode form, with one space for each run of spaces and underscores: what names are
/// matched by.
std::string fold_text(std::string_view text);

/// Folded and without spaces: "StudyName" and "study name" are one column, unless a file has both.
std::string without_spaces(std::string_view name);

/// Empty, or NA, N/A, null, NaN or the like.
bool is_missing(std::string_view cell);
/// Also "-", "?" and "None", which among words may be a value.
bool is_missing_number(std::string_view cell);

/// A finite number, perhaps with groups of thousands, a currency sign, a percent sign or an accountant's
/// minus.
std::optional<double> parse_number(std::string_view cell, char decimal);

/// Seconds since 1970 in UTC, which a time without a zone is taken for. With an unknown order, 01.02.2024 is
/// in February and 01/02/2024 is no date.
std::optional<double> parse_date(std::string_view cell, data::DateOrder order);

}  // namespace shoal::detail
