#include "data/tabular/sum_rows.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace shoal::detail {

void SumRows::Sums::add(std::span<const double> values) {
  ++rows_;
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (std::isnan(values[i])) continue;
    columns_[i].sum += values[i];
    columns_[i].largest = std::max(columns_[i].largest, std::abs(values[i]));
  }
}

SumRows::Sums::Match SumRows::Sums::match(std::span<const double> values) const {
  // A spreadsheet adds its numbers before it rounds them for the file.
  constexpr double kRounding = 0.005;
  Match match;
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (std::isnan(values[i]) || values[i] == 0) continue;
    ++match.numbers;
    if (std::abs(values[i] - columns_[i].sum) > kRounding * std::abs(values[i])) continue;
    ++match.equal;
    if (std::abs(values[i]) > (1 + kRounding) * columns_[i].largest) ++match.above;
    if (std::abs(values[i]) > 2 * columns_[i].largest) ++match.evident;
  }
  return match;
}

void SumRows::add(std::int64_t row, std::span<const double> values) {
  if (std::ranges::all_of(values, [](double value) { return std::isnan(value); })) return;
  file_.between.add(file_.last.values);
  Row& kept = file_.first.values.empty() ? file_.first : file_.last;
  kept.number = row;
  kept.values.assign(values.begin(), values.end());

  // Right after a subtotal, only the grand total can follow.
  const Sums::Match match = (file_.group.rows() > 0 ? file_.group : file_.groups).match(values);
  if (match.is_evident() || match.is_whole()) {
    file_.subtotals.push_back(row);
    file_.telling += file_.group.rows() > 0 && match.is_telling() ? 1 : 0;
    file_.group = Sums(file_.columns);
  } else {
    file_.group.add(values);
    file_.groups.add(values);
  }
}

void SumRows::end_file() {
  const FileState file = std::exchange(file_, FileState(file_.columns));
  if (file.telling >= 2 && file.group.rows() == 0) {
    found_.insert(found_.end(), file.subtotals.begin(), file.subtotals.end());
    return;
  }
  for (const auto& [total, other] : {std::pair{&file.last, &file.first}, {&file.first, &file.last}}) {
    Sums rest = file.between;
    rest.add(other->values);
    if (rest.match(total->values).is_evident()) return found_.push_back(total->number);
  }
}

}  // namespace shoal::detail
