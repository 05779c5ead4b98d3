#include "shoal/tables.h"

namespace shoal::data {

std::string csv_cell(std::string_view text) {
  const bool negative_number = text.starts_with('-') && text.size() > 1 &&
                               text.find_first_not_of("0123456789.", 1) == std::string_view::npos;
  const bool formula = text.find_first_of("=+-@\t\r") == 0 && !negative_number;
  if (!formula && text.find_first_of(",;\"\t\r\n") == std::string_view::npos) return std::string(text);
  // A leading apostrophe is how spreadsheets mark text.
  std::string cell = formula ? "\"'" : "\"";
  for (const char letter : text) cell.append(letter == '"' ? 2 : 1, letter);
  return cell + '"';
}

}  // namespace shoal::data
