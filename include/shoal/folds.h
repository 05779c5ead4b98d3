#pragma once

// Cross-validation.

#include <cstdint>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "shoal/data.h"

namespace shoal::data {

struct Fold {
  /// From 0 to `count - 1`.
  int index = 0;
  int count = 5;
  /// With 0, each run of `count` examples gives one to each fold, so sorted classes keep their proportions.
  /// For windows on a sequence, give their length. A fold is then one stretch, and shares nothing with the
  /// rest.
  std::int64_t overlap = 0;
};

}  // namespace shoal::data

namespace shoal::detail {

struct Selection {
  std::int64_t size = 0;
  std::function<std::int64_t(std::int64_t)> example;
};
/// Those that train, and those that validate.
std::pair<Selection, Selection> select_fold(std::int64_t size, const data::Fold& fold);

}  // namespace shoal::detail

namespace shoal::data {

/// The examples outside `fold`, which train, and those in it. Throws if either part would be empty.
template <class Batch>
std::pair<Source<Batch>, Source<Batch>> split(const Source<Batch>& source, const Fold& fold) {
  const auto part = [&](detail::Selection selection, const char* name) {
    const auto originals = [example = std::move(selection.example)](Indices indices) {
      std::vector<std::int64_t> chosen;
      for (const std::int64_t index : indices) chosen.push_back(example(index));
      return chosen;
    };
    Source<Batch> selected{
        selection.size,
        [whole = source.read, originals](Indices indices) { return whole(originals(indices)); },
        source.fingerprint + name + std::to_string(fold.index + 1) + '/' + std::to_string(fold.count),
        source.block};
    if (source.draw) {
      selected.draw = [whole = source.draw, originals](Indices indices, Seeds seeds) {
        return whole(originals(indices), seeds);
      };
    }
    return selected;
  };
  auto [training, validation] = detail::select_fold(source.size, fold);
  return {part(std::move(training), " without fold "), part(std::move(validation), " fold ")};
}

}  // namespace shoal::data
