#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "backend/cpu/ranges.h"
#include "backend/cpu/row_sums.h"
#include "runtime/kernel.h"

namespace shoal::detail::cpu {

/// A kernel's output that is a sum over many items. If it is small, the items are shared out, each share with
/// a partial sum of its own in scratch memory.
class SharedSum {
 public:
  SharedSum(std::int64_t items, std::int64_t size, std::int64_t most_shares)
      : size_(size),
        shares_(items, ceil_div(items, std::clamp<std::int64_t>(kPartialElements / size, 1, most_shares))) {}

  [[nodiscard]] const Ranges& shares() const { return shares_; }
  [[nodiscard]] std::size_t scratch_bytes() const {
    return shares_.count() == 1 ? 0 : shares_.count() * size_ * sizeof(float);
  }

  /// task(items, part, sums) has to write one of `parts` parts of the sum over those items.
  void run(const KernelCall& call, std::int64_t parts,
           FunctionRef<void(Range, std::int64_t, float*)> task) const {
    const Team& team = call.context.team;
    float* const sums = shares_.count() == 1 ? call.output<float>(0) : reinterpret_cast<float*>(call.scratch);
    team.parallel_for(shares_.count() * parts, [&](std::int64_t index) {
      task(shares_[index / parts], index % parts, sums + index / parts * size_);
    });
    if (shares_.count() != 1) sum_rows(team, sums, shares_.count(), size_, size_, call.output<float>(0));
  }

 private:
  static constexpr std::int64_t kPartialElements = std::int64_t{768} * 1024;

  std::int64_t size_;
  Ranges shares_;
};

}  // namespace shoal::detail::cpu
