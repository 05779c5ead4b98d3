#pragma once

#include <cstdint>

#include "backend/cpu/ranges.h"

namespace shoal::detail::cpu {

/// A cut of the result of a GEMM into tasks. It splits no sum, so it changes no bit.
struct Tiling {
  Ranges rows;
  Ranges columns;
  /// Finer tiles have multiples of these, which by default are whole tiles of the micro-kernel.
  std::int64_t row_multiple = 12;
  std::int64_t column_multiple = 64;
  /// A tile of few rows spends its time on fetching the right operand. So the last cuts make it as narrow as
  /// this.
  std::int64_t fewest_columns = 16;

  [[nodiscard]] std::int64_t count() const { return rows.count() * columns.count(); }
  [[nodiscard]] Range rows_of(std::int64_t tile) const { return rows[tile / columns.count()]; }
  [[nodiscard]] Range columns_of(std::int64_t tile) const { return columns[tile % columns.count()]; }

  /// This cut, or a finer one if `repeats` results of this kind would leave threads of `team` idle. Every
  /// tile packs its operands anew, so tiles stay as large as they can. An element costs `depth`
  /// multiplications.
  [[nodiscard]] Tiling for_team(const Team& team, std::int64_t repeats, std::int64_t depth) const;
};

/// Small tasks that each prepare their own operands repeat much of that work. This says whether `team`, for
/// which a kernel has only `tasks`, should prepare them once, in a pass that needs so many `floats` of
/// `team_scratch`.
bool takes_passes(const Team& team, std::int64_t tasks, std::int64_t floats);

}  // namespace shoal::detail::cpu
