// Copies whose source is contiguous along another axis than their result.
//
// Such a copy is a stack of plain transpositions. The rows of one are the last axes of the result, and its
// columns the axes that follow each other in the source. So short axes, such as the taps of a convolution's
// weights, join their neighbours and still fill whole vectors.

#include "backend/cpu/transposing_copy.h"

#include <algorithm>
#include <memory>
#include <vector>

#include "backend/cpu/dispatch.h"
#include "backend/cpu/ranges.h"
#include "backend/cpu/strided.h"
#include "backend/cpu/tiling.h"
#include "base/numeric.h"
#include "graph/graph.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/transposing_copy.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/transpose-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shoal::detail::cpu::HWY_NAMESPACE {
namespace {

/// Some axes of the copy, with their strides on both sides.
struct Axes {
  Layout from{.shape = {1}, .strides = {0}};
  Layout to = from;

  void add_outer(std::int64_t extent, std::int64_t from_stride, std::int64_t to_stride) {
    for (auto [layout, stride] : {std::pair{&from, from_stride}, {&to, to_stride}}) {
      layout->shape.insert(layout->shape.begin(), extent);
      layout->strides.insert(layout->strides.begin(), stride);
    }
  }
  [[nodiscard]] std::int64_t size() const { return from.size(); }
};

class TransposingCopy final : public Kernel {
 public:
  explicit TransposingCopy(const Layout& source) : dtype_(source.dtype) {
    const Shape dense = Layout::dense({dtype_, source.shape}).strides;
    std::vector<bool> taken(source.rank());
    const auto take = [&](Axes& axes, int axis) {
      axes.add_outer(source.shape[axis], source.strides[axis], dense[axis]);
      taken[axis] = true;
    };
    const auto continuation = [&] {
      const auto found = std::find(source.strides.begin(), source.strides.end() - 1, columns_.size());
      return static_cast<int>(found - source.strides.begin());
    };
    const int last = source.rank() - 1;
    take(rows_, last);
    while (columns_.size() < kLongSide && !taken[continuation()]) take(columns_, continuation());
    for (int axis = last - 1; axis >= 0 && !taken[axis]; --axis) take(rows_, axis);
    for (int axis = last; axis >= 0; --axis) {
      if (!taken[axis]) take(stack_, axis);
    }
    from_rows_ = rows_.from.collapsed();
    to_rows_ = columns_.to.collapsed();
  }

  void run(const KernelCall& call) const override {
    const Team& team = call.context.team;
    const bool is_wide =
        team.width() * kLongSide * kLongSide > stack_.size() * rows_.size() * columns_.size();
    const std::int64_t side = is_wide ? kShortSide : kLongSide;
    const Tiling blocks{{rows_.size(), side, kLineElements}, {columns_.size(), side, kLineElements}};
    Ranges::of_tasks(team, stack_.size() * blocks.count(), blocks.rows.longest() * blocks.columns.longest())
        .run(team, [&](Range range) {
          for (std::int64_t block = range.begin; block < range.end; ++block) {
            copy(call, block / blocks.count(), blocks.rows_of(block % blocks.count()),
                 blocks.columns_of(block % blocks.count()));
          }
        });
  }

 private:
  static constexpr std::int64_t kLongSide = 128;
  /// For a team that long sides would not keep busy.
  static constexpr std::int64_t kShortSide = 48;

  /// The offsets of a block's rows or columns.
  static std::array<std::int64_t, kLongSide> offsets_in(const Layout& layout, Range range) {
    std::array<std::int64_t, kLongSide> offsets{};
    for_each_run(layout, range.begin, range.size(),
                 [&](std::int64_t done, std::int64_t offset, std::int64_t length) {
                   for (std::int64_t i = 0; i < length; ++i)
                     offsets[done + i] = offset + i * layout.strides.back();
                 });
    return offsets;
  }

  static HWY_INLINE void prefetch_rows(const float* corner, const std::array<std::int64_t, kLongSide>& starts,
                                       std::int64_t rows, std::int64_t length) {
    for (std::int64_t row = 0; row < rows; ++row) {
      for (std::int64_t j = 0; j < length; j += kLineElements)
        __builtin_prefetch(corner + starts[row] + j, 0, 2);
    }
  }

  void copy(const KernelCall& call, std::int64_t matrix, Range rows, Range columns) const {
    const auto from_rows = offsets_in(from_rows_, rows);
    const auto to_rows = offsets_in(to_rows_, columns);
    const std::int64_t from_start = offset_of(stack_.from, matrix) + columns.begin;
    const std::int64_t to_start = offset_of(stack_.to, matrix) + rows.begin;
    if (size_of(dtype_) == sizeof(float)) {
      // The rows are too short and too many for the hardware to foresee them.
      prefetch_rows(call.input<float>(0) + from_start, from_rows, rows.size(), columns.size());
      prefetch_rows(call.output<float>(0) + to_start, to_rows, columns.size(), rows.size());
      return transpose_block(call.input<float>(0) + from_start, from_rows.data(), rows.size(), columns.size(),
                             call.output<float>(0) + to_start, to_rows.data());
    }
    visit_size(dtype_, [&]<class T>(T /*tag*/) {
      const T* const from = call.input<T>(0) + from_start;
      for (std::int64_t j = 0; j < columns.size(); ++j) {
        T* const to = call.output<T>(0) + to_start + to_rows[j];
        for (std::int64_t i = 0; i < rows.size(); ++i) to[i] = from[from_rows[i] + j];
      }
    });
  }

  DType dtype_;
  Axes stack_, rows_, columns_;
  /// Where the rows start in the source, and where the columns do in the result.
  Layout from_rows_, to_rows_;
};

KernelPtr bind_copy(const Layout& source) { return std::make_unique<TransposingCopy>(source); }

}  // namespace
}  // namespace shoal::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::detail::cpu {

HWY_EXPORT(bind_copy);

KernelPtr bind_transposing_copy(const KernelSpec& spec) {
  constexpr std::int64_t kFewestElements = 1024;
  if (!spec.attributes.graph("body")->nodes().empty() || spec.inputs.size() != 1 || spec.outputs.size() != 1)
    return nullptr;
  const Layout runs = spec.inputs[0].collapsed();
  if (runs.strides.back() <= 1 || std::ranges::count(runs.strides, 1) == 0 || runs.size() <= kFewestElements)
    return nullptr;
  return HWY_DYNAMIC_DISPATCH(bind_copy)(runs);
}

}  // namespace shoal::detail::cpu
#endif
