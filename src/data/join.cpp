#include <algorithm>

#include "base/fail.h"
#include "data/table.h"

namespace shoal::data {
namespace {

/// Row i of the result is row `rows[i]` of the parts, taken one after another.
Array gather_rows(const Arrays& parts, Indices rows) {
  Shape shape = parts.front().shape();
  shape.front() = std::ssize(rows);
  std::string bytes;
  for (const Array& part : parts) {
    bytes.resize(bytes.size() + part.nbytes());
    part.read(part.dtype(), std::as_writable_bytes(std::span(bytes).last(part.nbytes())));
  }
  return detail::Table(parts.front().dtype(), std::move(shape), std::move(bytes)).gather(rows);
}

std::string describe_example(const Source<Examples>& source) {
  std::string text;
  for (const Array& leaf : tree_leaves(source.read(std::vector<std::int64_t>{0}))) {
    text += fmt::format("{}{}{}", text.empty() ? "" : " with ", name_of(leaf.dtype()),
                        to_string(Shape(leaf.shape().begin() + 1, leaf.shape().end())));
  }
  return text;
}

}  // namespace

Source<Examples> join(const std::vector<Source<Examples>>& parts) {
  std::vector<Source<Examples>> filled = parts;
  std::erase_if(filled, [](const Source<Examples>& part) { return part.size == 0; });
  if (filled.size() < 2) return filled.empty() ? Source<Examples>() : filled.front();
  std::vector<std::int64_t> starts{0};
  detail::Checksum checksum;
  const std::string first = describe_example(filled.front());
  for (const Source<Examples>& part : filled) {
    if (const std::string own = describe_example(part); own != first)
      detail::fail("one part of the data has examples of {}, and another of {}. Make them alike.", first,
                   own);
    if (part.draw)
      detail::fail("join: a part has random augmentation. Join the parts first, and augment the result.");
    starts.push_back(starts.back() + part.size);
    checksum.add_text(part.fingerprint);
  }
  const auto read = [filled, starts](Indices indices) {
    detail::check_indices(indices, starts.back());
    if (indices.empty()) return filled.front().read(indices);
    std::vector<std::int64_t> sorted(indices.begin(), indices.end());
    std::ranges::sort(sorted);
    std::vector<Examples> batches;
    for (auto next = sorted.begin(); next != sorted.end();) {
      const std::ptrdiff_t part = std::ranges::upper_bound(starts, *next) - starts.begin() - 1;
      std::vector<std::int64_t> own;
      for (; next != sorted.end() && *next < starts[part + 1]; ++next) own.push_back(*next - starts[part]);
      batches.push_back(filled[part].read(own));
    }
    std::vector<std::int64_t> rows;
    for (const std::int64_t index : indices)
      rows.push_back(std::ranges::lower_bound(sorted, index) - sorted.begin());
    const auto gather = [&](Array Examples::* field) {
      Arrays fields;
      for (const Examples& batch : batches) fields.push_back(batch.*field);
      return fields.front().defined() ? gather_rows(fields, rows) : Array();
    };
    return Examples{gather(&Examples::inputs), gather(&Examples::targets), gather(&Examples::mask)};
  };
  const bool is_known = std::ranges::none_of(filled, &std::string::empty, &Source<Examples>::fingerprint);
  return {starts.back(), read, is_known ? checksum.hex() : ""};
}

}  // namespace shoal::data
