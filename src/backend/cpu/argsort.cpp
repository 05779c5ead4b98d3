// The order of the elements along the last axis. NaN counts as the largest value.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <span>

#include "backend/cpu/ranges.h"
#include "backend/cpu/registry.h"
#include "backend/cpu/scratch.h"
#include "base/numeric.h"
#include "runtime/axis_view.h"

namespace shoal::detail::cpu {
namespace {

template <class T>
class Argsort final : public Kernel {
 public:
  explicit Argsort(const KernelSpec& spec)
      : view_(AxisView::around_last(spec.inputs[0].shape)),
        kept_(spec.attributes.integer("count")),
        descending_(spec.attributes.flag("descending")) {}

  void run(const KernelCall& call) const override {
    Ranges::of_tasks(call.context.team, view_.outer, view_.extent * kCostOfSorting)
        .run(call.context.team, [&](Range rows) {
          for (std::int64_t row = rows.begin; row < rows.end; ++row) {
            sort_row(call.input<T>(0) + row * view_.extent, call.output<std::int32_t>(0) + row * kept_);
          }
        });
  }

 private:
  static constexpr std::int64_t kCostOfSorting = 16;

  struct Entry {
    T value;
    std::int32_t index;
  };

  static bool is_below(T a, T b) { return a < b || (std::isnan(b) && !std::isnan(a)); }

  void sort_row(const T* x, std::int32_t* out) const {
    const std::span entries(reinterpret_cast<Entry*>(thread_scratch(view_.extent * sizeof(Entry))),
                            view_.extent);
    for (std::int32_t i = 0; i < view_.extent; ++i) entries[i] = {x[i], i};
    // Breaking ties by index makes any sort stable, and std::stable_sort would allocate.
    const auto comes_first = [this](const Entry& a, const Entry& b) {
      if (is_below(a.value, b.value)) return !descending_;
      if (is_below(b.value, a.value)) return descending_;
      return a.index < b.index;
    };
    const auto end_of_kept = entries.begin() + kept_;
    std::nth_element(entries.begin(), end_of_kept, entries.end(), comes_first);
    std::sort(entries.begin(), end_of_kept, comes_first);
    for (std::int64_t i = 0; i < kept_; ++i) out[i] = entries[i].index;
  }

  AxisView view_;
  std::int64_t kept_;
  bool descending_;
};

KernelPtr bind_argsort(const KernelSpec& spec) {
  return visit_dtype(spec.inputs[0].dtype, [&]<class T>(T) { return bind_kernel<Argsort<T>>(spec); });
}

const Registration kArgsort({"argsort", bind_argsort, not_half});

}  // namespace
}  // namespace shoal::detail::cpu
