#pragma once

// The mean and the spread of a column, in one pass and bounded memory.

#include <cmath>
#include <cstdint>
#include <map>
#include <optional>
#include <vector>

namespace shoal::detail {

struct Moments {
  std::int64_t count = 0;
  double mean = 0, squares = 0;
  double lowest = INFINITY, highest = -INFINITY;

  void add(double value);
  void merge(const Moments& other);
  [[nodiscard]] double deviation() const {
    return count > 0 ? std::sqrt(squares / static_cast<double>(count)) : 0;
  }
};

/// Moments that can leave out wild values, such as one 99999999 among incomes.
///
/// A heavy tail thins out gradually, while a wild value lies beyond a gap. So the values are binned by the
/// power of two of their distance from a centre, and a gap shows as empty bins.
class RobustMoments {
 public:
  struct Parts {
    Moments usual, wild;
  };

  void add(double value);
  /// Wild are those beyond `gap` empty bins, if they are one value or at most a twentieth of all that are off
  /// the centre.
  [[nodiscard]] Parts split(int gap) const;

 private:
  void choose_centre();

  /// Until there is a centre, which is their median.
  std::vector<double> first_;
  std::optional<double> centre_;
  Moments at_centre_;
  std::map<int, Moments> bins_;
};

}  // namespace shoal::detail
