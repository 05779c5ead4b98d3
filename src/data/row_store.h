#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "io/file.h"
#include "shoal/data.h"

namespace shoal::detail {

/// Rows of one length that were costly to make, such as parsed text or decoded images. All but the last few
/// megabytes go to a scratch file, so the memory does not grow with them. Append first; then any thread may
/// read.
class RowStore {
 public:
  explicit RowStore(std::size_t row_bytes) : row_bytes_(row_bytes) {}

  /// Any number of whole rows.
  void append(std::span<const std::byte> rows);
  /// One row after another.
  void read(data::Indices indices, std::span<std::byte> destination) const;
  /// As many rows from `first` on as fill `destination`.
  void read_from(std::int64_t first, std::span<std::byte> destination) const;

  [[nodiscard]] std::int64_t rows() const { return rows_; }
  /// For `Source::block` and `Source::fingerprint`. Both depend on the rows alone.
  [[nodiscard]] std::int64_t block() const;
  [[nodiscard]] std::string fingerprint() const;

 private:
  void announce(std::uint64_t offset) const;

  std::size_t row_bytes_;
  std::int64_t rows_ = 0;
  std::optional<File> file_;
  std::uint64_t bytes_in_file_ = 0;
  std::string tail_;
  Checksum checksum_of_file_;
  /// The blocks that the system was last told of, each in the slot of its number.
  mutable std::vector<std::atomic<std::uint64_t>> announced_ = std::vector<std::atomic<std::uint64_t>>(4096);
};

}  // namespace shoal::detail
