#include "data/table.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "base/fail.h"

namespace shoal::detail {
namespace {

std::string content_of(const Array& array) {
  std::string content(array.nbytes(), '\0');
  array.read(array.dtype(), std::as_writable_bytes(std::span(content)));
  return content;
}

}  // namespace

void check_indices(data::Indices indices, std::int64_t size) {
  for (const std::int64_t index : indices) {
    if (index < 0 || index >= size) {
      fail("read: there is no example {} in a source of {}. Use indices from 0 to {}.", index, size,
           size - 1);
    }
  }
}

Table::Table(DType dtype, Shape shape, std::string storage)
    : dtype_(dtype),
      shape_(std::move(shape)),
      row_bytes_(static_cast<std::size_t>(element_count({shape_.begin() + 1, shape_.end()})) *
                 size_of(dtype)),
      storage_(std::make_shared<const std::string>(std::move(storage))),
      bytes_(bytes_of(*storage_).last(static_cast<std::size_t>(rows()) * row_bytes_)) {}

Table::Table(const Array& array) : Table(array.dtype(), array.shape(), content_of(array)) {}

Table Table::slice(std::int64_t begin, std::int64_t end) const {
  Table part = *this;
  part.shape_.front() = end - begin;
  part.bytes_ = bytes_.subspan(static_cast<std::size_t>(begin) * row_bytes_,
                               static_cast<std::size_t>(end - begin) * row_bytes_);
  return part;
}

Array Table::gather(data::Indices indices) const {
  check_indices(indices, rows());
  Shape shape = shape_;
  shape.front() = std::ssize(indices);
  return Array::build(dtype_, std::move(shape), [&](std::span<std::byte> destination) {
    auto next = destination.begin();
    for (const std::int64_t index : indices) {
      next = std::copy_n(bytes_.data() + static_cast<std::size_t>(index) * row_bytes_, row_bytes_, next);
    }
  });
}

void Table::add_to(Checksum& checksum) const {
  checksum.add_text(name_of(dtype_));
  checksum.add(std::as_bytes(std::span(shape_)));
  checksum.add(bytes_);
}

data::Source<Arrays> array_source(const Arrays& leaves, const std::vector<std::string>& paths) {
  if (leaves.empty()) fail("from_arrays: the tree holds no arrays. Pass one with a row per example.");
  std::vector<Table> tables;
  Checksum checksum;
  for (std::size_t i = 0; i < leaves.size(); ++i) {
    if (leaves[i].ndim() == 0) {
      fail("from_arrays: \"{}\" is a scalar. Give every array a first axis with a row per example.",
           paths[i]);
    }
    if (leaves[i].shape(0) != leaves[0].shape(0)) {
      fail("from_arrays: \"{}\" has {} rows, but \"{}\" has {}. Give every array one row per example.",
           paths[i], leaves[i].shape(0), paths[0], leaves[0].shape(0));
    }
    tables.emplace_back(leaves[i]).add_to(checksum);
  }
  return {leaves[0].shape(0),
          [tables = std::move(tables)](data::Indices indices) {
            Arrays batch;
            batch.reserve(tables.size());
            for (const Table& table : tables) batch.push_back(table.gather(indices));
            return batch;
          },
          checksum.hex()};
}

}  // namespace shoal::detail
