#include "data/labelled.h"

#include <algorithm>
#include <set>
#include <utility>

#include "base/fail.h"

namespace shoal::detail {
namespace {

/// A label this far above all others, and further than they are many, is damage rather than a class.
constexpr std::int64_t kSuspiciousLabelGap = 16;

/// One more than the largest label that is not a stray.
std::int64_t count_classes(const std::vector<std::int32_t>& labels) {
  const std::set<std::int32_t> distinct(labels.begin(), labels.end());
  const std::int64_t largest_gap = std::max<std::int64_t>(kSuspiciousLabelGap, std::ssize(distinct));
  std::int64_t classes = *distinct.begin() + 1;
  for (const std::int32_t label : distinct) {
    if (label - classes > largest_gap) break;
    classes = label + 1;
  }
  return classes;
}

}  // namespace

std::int64_t check_labels(std::string_view file, const std::vector<std::int32_t>& labels,
                          std::int64_t classes) {
  if (classes == 0) classes = count_classes(labels);
  const auto stray = std::ranges::find_if(labels, [&](std::int32_t label) { return label >= classes; });
  if (stray != labels.end()) {
    fail(
        "{}: label {} of example {} is out of range: the classes are 0 to {}. Fix the label, or train with "
        "--classes {}.",
        file, *stray, stray - labels.begin(), classes - 1, std::ranges::max(labels) + 1);
  }
  return classes;
}

data::Images make_images(Table pixels, std::optional<Table> labels, std::int64_t classes) {
  Checksum checksum;
  pixels.add_to(checksum);
  if (labels) labels->add_to(checksum);
  data::Images images{
      {pixels.rows(), {}, checksum.hex()}, {pixels.shape().begin() + 1, pixels.shape().end()}, classes};
  images.examples.read = [pixels = std::move(pixels), labels = std::move(labels)](data::Indices indices) {
    return data::Examples{pixels.gather(indices), labels ? labels->gather(indices) : Array()};
  };
  return images;
}

}  // namespace shoal::detail
