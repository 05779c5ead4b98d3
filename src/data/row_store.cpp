#include "data/row_store.h"

#include <algorithm>

#include "data/table.h"

namespace shoal::detail {
namespace {

constexpr std::size_t kBytesInMemory = std::size_t{4} << 20;
/// Up to here, rows are shuffled freely. Runs resume into the order that these two give: keep them.
constexpr std::size_t kFreelyShuffledBytes = std::size_t{64} << 20;
constexpr std::size_t kBlockBytes = std::size_t{256} << 10;

}  // namespace

void RowStore::append(std::span<const std::byte> rows) {
  if (tail_.size() + rows.size() > kBytesInMemory) {
    if (!file_) file_.emplace(File::open_scratch());
    file_->write(bytes_of(tail_));
    checksum_of_file_.add(bytes_of(tail_));
    bytes_in_file_ += tail_.size();
    tail_.clear();
  }
  tail_.append(reinterpret_cast<const char*>(rows.data()), rows.size());
  rows_ += static_cast<std::int64_t>(rows.size() / row_bytes_);
}

void RowStore::read_from(std::int64_t first, std::span<std::byte> destination) const {
  const std::uint64_t offset = static_cast<std::uint64_t>(first) * row_bytes_;
  const std::size_t in_file = std::min(destination.size(), bytes_in_file_ - std::min(offset, bytes_in_file_));
  if (in_file > 0) file_->read_at(offset, destination.first(in_file));
  if (in_file == destination.size()) return;
  std::copy_n(bytes_of(tail_).data() + (offset + in_file - bytes_in_file_), destination.size() - in_file,
              destination.data() + in_file);
}

void RowStore::read(data::Indices indices, std::span<std::byte> destination) const {
  check_indices(indices, rows_);
  for (std::size_t i = 0, run = 0; i < indices.size(); i += run) {
    const std::uint64_t offset = static_cast<std::uint64_t>(indices[i]) * row_bytes_;
    run = 1;
    if (offset >= bytes_in_file_) {
      std::copy_n(bytes_of(tail_).data() + (offset - bytes_in_file_), row_bytes_,
                  destination.data() + i * row_bytes_);
      continue;
    }
    while (i + run < indices.size() && indices[i + run] == indices[i + run - 1] + 1 &&
           offset + run * row_bytes_ < bytes_in_file_) {
      ++run;
    }
    announce(offset);
    file_->read_at(offset, destination.subspan(i * row_bytes_, run * row_bytes_));
  }
}

/// The other rows of a block will be wanted soon, and a disk gives them for little more than the first.
void RowStore::announce(std::uint64_t offset) const {
  const std::uint64_t number = offset / kBlockBytes;
  if (announced_[number % announced_.size()].exchange(number + 1, std::memory_order_relaxed) != number + 1)
    file_->expect_read(number * kBlockBytes, kBlockBytes);
}

std::int64_t RowStore::block() const {
  if (bytes_in_file_ + tail_.size() <= kFreelyShuffledBytes) return 0;
  return static_cast<std::int64_t>(std::max<std::size_t>(1, kBlockBytes / row_bytes_));
}

std::string RowStore::fingerprint() const {
  Checksum checksum = checksum_of_file_;
  checksum.add(bytes_of(tail_));
  return checksum.hex();
}

}  // namespace shoal::detail
