#include "table_scores.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace shoal::cli {
namespace {

/// Counts the scores of one class by their log-odds. Two within a bin, about 0.01 wide, count as a tie.
class RankHistogram {
 public:
  void add(double probability, bool member) {
    const double odds = std::isnan(probability) ? 0 : std::log(probability) - std::log1p(-probability);
    const double place = (std::clamp(odds, -kReach, kReach) + kReach) / (2 * kReach) * (kBins - 1);
    ++counts_[static_cast<std::size_t>(place)][member ? 1 : 0];
  }

  /// The chance that a member scores above another example. NaN unless there are both.
  [[nodiscard]] double auc() const {
    double members = 0;
    double others = 0;
    double wins = 0;
    for (const auto& [other, member] : counts_) {
      wins += member * (others + other / 2);
      members += member;
      others += other;
    }
    return wins / (members * others);
  }

 private:
  static constexpr double kReach = 20;
  static constexpr std::size_t kBins = 4096;

  std::vector<std::array<double, 2>> counts_{kBins};
};

}  // namespace

Figures score_classes(const data::Preparation& preparation, const Predictor& predictor,
                      const Source& source) {
  const std::size_t classes = preparation.labels().size();
  std::vector<RankHistogram> histograms(classes);
  double commonest = 0;
  predictor.for_each_batch(source, /*raw=*/false,
                           [&](const data::Examples& batch, const std::vector<float>& outputs) {
                             auto probability = outputs.begin();
                             for (const std::int32_t label : batch.targets.to_vector<std::int32_t>()) {
                               commonest += label == preparation.commonest_class() ? 1 : 0;
                               for (std::size_t other = 0; other < classes; ++other)
                                 histograms[other].add(*probability++, std::cmp_equal(other, label));
                             }
                           });
  double sum = 0;
  double present = 0;
  for (const RankHistogram& histogram : histograms) {
    if (const double auc = histogram.auc(); !std::isnan(auc)) {
      sum += auc;
      ++present;
    }
  }
  return {{"baseline_accuracy", figure(commonest / static_cast<double>(source.size))},
          {"auc", figure(sum / present)}};
}

Figures score_regression(const data::Preparation& preparation, const Predictor& predictor,
                         const Source& source) {
  // In standard deviations of the training rows, whose mean is 0.
  double errors = 0;
  double sum = 0;
  double squares = 0;
  predictor.for_each_batch(source, /*raw=*/true,
                           [&](const data::Examples& batch, const std::vector<float>& outputs) {
                             auto output = outputs.begin();
                             for (const double target : batch.targets.to_vector<double>()) {
                               errors += std::pow(*output++ - target, 2);
                               sum += target;
                               squares += target * target;
                             }
                           });
  const auto count = static_cast<double>(source.size);
  const double unit = preparation.to_value(1) - preparation.to_value(0);
  return {{"rmse", figure(unit * std::sqrt(errors / count))},
          {"baseline_rmse", figure(unit * std::sqrt(squares / count))},
          {"r2", figure(1 - errors / (squares - sum * sum / count))}};
}

}  // namespace shoal::cli
