// Running sums along an axis.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "backend/cpu/ranges.h"
#include "backend/cpu/registry.h"
#include "base/numeric.h"
#include "runtime/axis_view.h"

namespace shoal::detail::cpu {
namespace {

template <class T>
class Cumsum final : public Kernel {
 public:
  explicit Cumsum(const KernelSpec& spec)
      : view_(AxisView::around(spec.inputs[0].shape, spec.attributes.integer("axis"))),
        columns_(view_.inner, kWidth),
        reverse_(spec.attributes.flag("reverse")) {}

  [[nodiscard]] bool can_overwrite(std::size_t /*input*/, std::size_t /*output*/) const override {
    return true;
  }

  void run(const KernelCall& call) const override {
    const Ranges tasks = Ranges::of_tasks(call.context.team, view_.outer * columns_.count(),
                                          view_.extent * columns_.longest());
    tasks.run(call.context.team, [&](Range strips) {
      for (std::int64_t strip = strips.begin; strip < strips.end; ++strip) {
        const Range columns = columns_[strip % columns_.count()];
        const std::int64_t start = strip / columns_.count() * view_.extent * view_.inner + columns.begin;
        sum_strip(call.input<T>(0) + start, columns.size(), call.output<T>(0) + start);
      }
    });
  }

 private:
  static constexpr std::int64_t kWidth = 128;
  /// A running sum in f32 stops growing once it is 2^24 times its terms.
  using Total = std::conditional_t<std::is_floating_point_v<T>, double, T>;

  void sum_strip(const T* x, std::int64_t width, T* out) const {
    std::array<Total, kWidth> totals;
    std::fill_n(totals.begin(), width, Total{0});
    for (std::int64_t step = 0; step < view_.extent; ++step) {
      const std::int64_t row = (reverse_ ? view_.extent - 1 - step : step) * view_.inner;
#pragma omp simd
      for (std::int64_t j = 0; j < width; ++j) {
        totals[j] += x[row + j];
        out[row + j] = static_cast<T>(totals[j]);
      }
    }
  }

  AxisView view_;
  Ranges columns_;
  bool reverse_;
};

KernelPtr bind_cumsum(const KernelSpec& spec) {
  return visit_dtype(spec.inputs[0].dtype,
                     [&]<class T>(T) { return bind_kernel<Cumsum<Wrapping<T>>>(spec); });
}

const Registration kCumsum({"cumsum", bind_cumsum, not_half});

}  // namespace
}  // namespace shoal::detail::cpu
