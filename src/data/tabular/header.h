#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "io/input_files.h"
#include "shoal/tables.h"

namespace shoal::detail {

/// How one file of a table begins.
struct TableHeader {
  char separator = ',';
  /// 0 in a file without a header, whose columns are named by their numbers from 1.
  std::int64_t line = 0;
  std::vector<std::string> names{};
  /// Whether one of the names is among those that were expected.
  bool is_expected = false;
  /// Whether each row begins with a name of its own, as from R's write.table. `names` has an empty one for
  /// it.
  bool has_row_names = false;
  /// Whether the header and the first rows have exactly one space between cells, so that two mean an empty
  /// one.
  bool has_single_spaces = false;
};

/// The header is the row with the most of the `expected` names, which also tells the separator.
TableHeader find_header(const InputFile& file, const data::TableFormat& format,
                        const std::vector<std::string>& expected);

}  // namespace shoal::detail
