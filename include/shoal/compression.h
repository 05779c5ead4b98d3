#pragma once

#include <cstdint>

namespace shoal::data {

enum class Compression : std::uint8_t {
  /// Reading goes by the file's first bytes, and writing by whether its name ends in ".gz".
  automatic,
  none,
  gzip,
  zlib
};

}  // namespace shoal::data
