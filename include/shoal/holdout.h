#pragma once

#include <cstdint>

namespace shoal::data {

/// Chooses the examples that validate, without knowing how many there are: one at random from each run of
/// 1 / share. So the share is exact, and data that is sorted by class keeps its proportions.
struct Holdout {
  /// From 0, for none, to below 1.
  double share = 0.2;
  std::uint64_t seed = 0;

  [[nodiscard]] bool validates(std::int64_t example) const;
};

}  // namespace shoal::data
