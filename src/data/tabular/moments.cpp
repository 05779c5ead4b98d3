#include "data/tabular/moments.h"

#include <algorithm>
#include <utility>

namespace shoal::detail {

void Moments::add(double value) {
  // Welford's update, which keeps its digits when the mean is far from zero.
  const double step = value - mean;
  mean += step / static_cast<double>(++count);
  squares += step * (value - mean);
  lowest = std::min(lowest, value);
  highest = std::max(highest, value);
}

void Moments::merge(const Moments& other) {
  if (other.count == 0) return;
  const double step = other.mean - mean;
  const double share = static_cast<double>(other.count) / static_cast<double>(count + other.count);
  squares += other.squares + step * step * share * static_cast<double>(count);
  mean += step * share;
  count += other.count;
  lowest = std::min(lowest, other.lowest);
  highest = std::max(highest, other.highest);
}

void RobustMoments::add(double value) {
  constexpr std::size_t kValuesForCentre = 255;
  if (centre_) return (value == *centre_ ? at_centre_ : bins_[std::ilogb(value - *centre_)]).add(value);
  first_.push_back(value);
  if (first_.size() == kValuesForCentre) choose_centre();
}

void RobustMoments::choose_centre() {
  std::vector<double> values = std::exchange(first_, {});
  std::ranges::sort(values);
  centre_ = values.empty() ? 0 : values[values.size() / 2];
  for (const double value : values) add(value);
}

RobustMoments::Parts RobustMoments::split(int gap) const {
  constexpr std::int64_t kFewestUsual = 8;
  constexpr std::int64_t kRarer = 20;
  if (!centre_) {
    RobustMoments centred = *this;
    centred.choose_centre();
    return centred.split(gap);
  }
  std::int64_t all = 0;
  for (const auto& [power, bin] : bins_) all += bin.count;
  Parts parts{at_centre_, {}};
  int last_power = 0;
  for (const auto& [power, bin] : bins_) {
    const std::int64_t within = parts.usual.count - at_centre_.count;
    const bool is_wild = parts.wild.count > 0 || (within >= kFewestUsual && power - last_power > gap &&
                                                  all - within <= std::max<std::int64_t>(1, all / kRarer));
    (is_wild ? parts.wild : parts.usual).merge(bin);
    last_power = power;
  }
  return parts;
}

}  // namespace shoal::detail
