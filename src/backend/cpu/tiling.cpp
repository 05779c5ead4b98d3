#include "backend/cpu/tiling.h"

#include <algorithm>

namespace shoal::detail::cpu {
namespace {

/// Waking a thread costs about as much as this many multiplications.
constexpr std::int64_t kSmallestTile = std::int64_t{256} << 10;
/// From here on, the time until the last thread is done counts for more than that cost.
constexpr std::int64_t kManyThreads = 16;

/// Whether the last round of tasks leaves the threads idle for less than a tenth of the time.
bool keeps_busy(std::int64_t tasks, std::int64_t threads) {
  return 10 * tasks >= 9 * round_up(tasks, threads);
}

/// The next finer cut that there is, or with `halves` one of about twice as many ranges.
Ranges finer(const Ranges& ranges, std::int64_t multiple, bool halves) {
  const std::int64_t next = (ranges.longest() - 1) / multiple * multiple;
  return {ranges.total(), halves ? std::min(next, round_up(ranges.longest() / 2, multiple)) : next, multiple};
}

}  // namespace

Tiling Tiling::for_team(const Team& team, std::int64_t repeats, std::int64_t depth) const {
  const std::int64_t threads = team.width();
  const std::int64_t smallest = threads < kManyThreads ? kSmallestTile : kSmallestTile / 4;
  Tiling cut = *this;
  while (!keeps_busy(repeats * cut.count(), threads)) {
    const std::int64_t height = cut.rows.longest();
    const std::int64_t width = cut.columns.longest();
    if (height * width * depth < 2 * smallest) break;
    // This loop is serial time in every call, so it takes long steps while it is far from its end.
    const bool halves = 4 * repeats * cut.count() <= threads;
    // The last two rows of micro-kernel tiles part only once the columns are as narrow as they get.
    const std::int64_t fewest_rows = width > fewest_columns ? 2 * row_multiple : row_multiple;
    if (width > column_multiple && (width >= height || height <= 2 * row_multiple)) {
      cut.columns = finer(cut.columns, column_multiple, halves);
    } else if (height > fewest_rows) {
      cut.rows = finer(cut.rows, row_multiple, halves);
    } else if (width > fewest_columns) {
      cut.columns = finer(cut.columns, fewest_columns, halves);
    } else {
      break;
    }
  }
  return cut;
}

bool takes_passes(const Team& team, std::int64_t tasks, std::int64_t floats) {
  constexpr std::int64_t kMostFloats = std::int64_t{16} << 20;
  return team.width() >= kManyThreads && team.width() > tasks && floats <= kMostFloats;
}

}  // namespace shoal::detail::cpu
