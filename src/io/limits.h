#pragma once

// What the readers of files accept. Past a limit they stop at once, with an error that names it.

#include <cstdint>

namespace shoal::data {

/// One line, CSV record, fixed-length record, TFRecord or image file.
inline constexpr std::int64_t kMaxRecordBytes = std::int64_t{256} << 20;
/// One row of a table, which is also how far an unclosed quote is followed.
inline constexpr std::int64_t kMaxRowBytes = std::int64_t{16} << 20;
inline constexpr std::int64_t kMaxColumns = 100'000;
/// Of a table's target.
inline constexpr std::int64_t kMaxClasses = 1000;
/// Of a column with an embedding. Its rarer values share one vector.
inline constexpr std::int64_t kMaxEmbeddedCategories = 100'000;
inline constexpr std::int64_t kMaxImagePixels = std::int64_t{1} << 28;

/// Compressed data may give this much, and beyond it `kMaxExpansion` bytes for each of its own.
inline constexpr std::int64_t kFreeExpansionBytes = std::int64_t{256} << 20;
inline constexpr std::int64_t kMaxExpansion = 500;

}  // namespace shoal::data
