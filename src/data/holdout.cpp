#include <cmath>

#include "base/fail.h"
#include "data/permutation.h"
#include "shoal/data.h"

namespace shoal::data {

bool Holdout::validates(std::int64_t example) const {
  constexpr double kLeastShare = 1e-9;
  if (share == 0) return false;
  if (!(share >= kLeastShare && share < 1))
    detail::fail("the validation share is {}. Choose a fraction between 0 and 1, such as 0.2.", share);
  const auto start = [&](std::int64_t run) { return std::llround(static_cast<double>(run) / share); };
  auto run = static_cast<std::int64_t>(static_cast<double>(example) * share);
  // Rounding may put the estimate one off.
  while (start(run) > example) --run;
  while (start(run + 1) <= example) ++run;
  const auto length = static_cast<std::uint64_t>(start(run + 1) - start(run));
  const std::uint64_t chosen = detail::mix(detail::mix(seed) + static_cast<std::uint64_t>(run)) % length;
  return static_cast<std::uint64_t>(example - start(run)) == chosen;
}

}  // namespace shoal::data
