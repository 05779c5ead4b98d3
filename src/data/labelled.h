#pragma once

// What the readers of labelled examples in memory share.

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "data/table.h"
#include "shoal/data.h"

namespace shoal::detail {

/// Throws unless the labels, one or more and none negative, are below `classes`; 0 takes the count from them.
/// Returns the count.
std::int64_t check_labels(std::string_view file, const std::vector<std::int32_t>& labels,
                          std::int64_t classes);

data::Images make_images(Table pixels, std::optional<Table> labels, std::int64_t classes);

}  // namespace shoal::detail
