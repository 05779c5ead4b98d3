#include "shoal/folds.h"

#include <algorithm>

#include "base/fail.h"
#include "base/numeric.h"
#include "data/permutation.h"

namespace shoal::detail {
namespace {

/// The few examples past the last whole run always train.
std::pair<Selection, Selection> interleaved(std::int64_t size, const data::Fold& fold) {
  const std::int64_t count = fold.count;
  const std::int64_t runs = size / count;
  const auto place_in = [=](std::int64_t run) {
    return run == runs ? count : static_cast<std::int64_t>((mix(run) % count + fold.index) % count);
  };
  const auto training = [=](std::int64_t index) {
    const std::int64_t run = index / (count - 1);
    const std::int64_t place = index % (count - 1);
    return run * count + place + (place >= place_in(run) ? 1 : 0);
  };
  return {{size - runs, training}, {runs, [=](std::int64_t run) { return run * count + place_in(run); }}};
}

std::pair<Selection, Selection> stretch(std::int64_t size, const data::Fold& fold) {
  const std::int64_t begin = size * fold.index / fold.count;
  const std::int64_t end = size * (fold.index + 1) / fold.count;
  const std::int64_t before = std::max<std::int64_t>(begin - fold.overlap, 0);
  const std::int64_t gap = std::min(end + fold.overlap, size) - before;
  return {{size - gap, [=](std::int64_t index) { return index < before ? index : index + gap; }},
          {ceil_div(end - begin, fold.overlap),
           [=](std::int64_t index) { return begin + index * fold.overlap; }}};
}

}  // namespace

std::pair<Selection, Selection> select_fold(std::int64_t size, const data::Fold& fold) {
  if (fold.count < 2 || fold.index < 0 || fold.index >= fold.count || fold.overlap < 0)
    fail("there is no fold {} of {}. Use two or more, and choose one of them.", std::int64_t{fold.index} + 1,
         fold.count);
  auto parts = fold.overlap == 0 ? interleaved(size, fold) : stretch(size, fold);
  if (parts.first.size == 0 || parts.second.size == 0)
    fail("{} examples are too few for {} folds. Add more, or use fewer folds.", size, fold.count);
  return parts;
}

}  // namespace shoal::detail
