#pragma once

// Which files of a folder are images, and which class and part of the data each belongs to.

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "shoal/paths.h"

namespace shoal::detail {

struct LabelledFile {
  std::filesystem::path path;
  std::string label;
};

struct ImageListing {
  /// The second is empty unless the data has a part of its own that validates.
  std::vector<LabelledFile> training{}, validation{};
  /// What was used and what was passed over, a sentence each.
  std::vector<std::string> notes{};
};

/// See `data::read_image_folder`. A folder that is named as one of `classes` is never taken for a wrapping.
ImageListing list_by_class(const Paths& paths, const std::vector<std::string>& classes);

}  // namespace shoal::detail
