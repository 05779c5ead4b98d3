// Reading and updating the rows of x[batch, rows, width] that indices[batch, count] name.

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <type_traits>

#include "backend/cpu/dispatch.h"
#include "backend/cpu/ranges.h"
#include "base/numeric.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/indexing.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shoal::detail::cpu::HWY_NAMESPACE {
namespace {

class Indices {
 public:
  explicit Indices(const KernelSpec& spec)
      : rows_(spec.inputs[0].shape[1]),
        count_(spec.inputs[1].shape[1]),
        batch_stride_(spec.inputs[1].strides[0]),
        stride_(spec.inputs[1].strides[1]) {}

  [[nodiscard]] std::int64_t count() const { return count_; }

  /// The row that an index names. A negative one counts from the end.
  [[nodiscard]] std::optional<std::int64_t> row(const KernelCall& call, std::int64_t batch,
                                                std::int64_t position) const {
    const std::int64_t index = call.input<std::int32_t>(1)[batch * batch_stride_ + position * stride_];
    if (index < -rows_ || index >= rows_) return std::nullopt;
    return index < 0 ? index + rows_ : index;
  }

 private:
  std::int64_t rows_;
  std::int64_t count_;
  std::int64_t batch_stride_;
  std::int64_t stride_;
};

template <class T>
class Take final : public Kernel {
 public:
  /// A row that does not exist reads as `missing`.
  Take(const KernelSpec& spec, T missing) : x_(spec.inputs[0]), indices_(spec), missing_(missing) {}

  void run(const KernelCall& call) const override {
    const std::int64_t width = x_.shape[2];
    Ranges::of_tasks(call.context.team, x_.shape[0] * indices_.count(), width)
        .run(call.context.team, [&](Range results) {
          // One division for each example, since one for each index would cost more than reading a narrow
          // row.
          for (std::int64_t first = results.begin; first < results.end;) {
            const std::int64_t start = first % indices_.count();
            const Range positions{start, std::min(start + results.end - first, indices_.count())};
            read_rows(call, first / indices_.count(), positions, call.output<T>(0) + first * width);
            first += positions.size();
          }
        });
  }

 private:
  void read_rows(const KernelCall& call, std::int64_t batch, Range positions, T* out) const {
    const std::int64_t width = x_.shape[2];
    const std::int64_t stride = x_.strides[1];
    const T* const table = call.input<T>(0) + batch * x_.strides[0];
    for (std::int64_t position = positions.begin; position < positions.end; ++position, out += width) {
      const std::optional<std::int64_t> row = indices_.row(call, batch, position);
      if (!row) {
        std::fill_n(out, width, missing_);
      } else if (width == 1) {
        *out = table[*row * stride];
      } else {
        std::copy_n(table + *row * stride, width, out);
      }
    }
  }

  Layout x_;
  Indices indices_;
  T missing_;
};

enum class Update : std::uint8_t { replace, add, multiply, minimum, maximum };

template <Update kUpdate, class T>
HWY_INLINE T updated(T old, T update) {
  using W = Wrapping<T>;
  if constexpr (kUpdate == Update::replace) return update;
  if constexpr (kUpdate == Update::add) return static_cast<T>(static_cast<W>(old) + static_cast<W>(update));
  if constexpr (kUpdate == Update::multiply)
    return static_cast<T>(static_cast<W>(old) * static_cast<W>(update));
  return (kUpdate == Update::minimum ? old < update : old > update) || std::isnan(old) ? old : update;
}

/// Tasks own columns, not updates, so the updates of one row apply in their order and without atomics.
template <class T, Update kUpdate>
class Scatter final : public Kernel {
 public:
  explicit Scatter(const KernelSpec& spec)
      : shape_(spec.inputs[0].shape),
        is_uniform_(!spec.inputs[0].is_dense()),
        indices_(spec),
        columns_(shape_[2], kColumns, kLanes) {}

  [[nodiscard]] bool can_overwrite(std::size_t input, std::size_t /*output*/) const override {
    return input == 0;
  }

  void run(const KernelCall& call) const override {
    const T* const x = call.input<T>(0);
    T* const out = call.output<T>(0);
    if (x != out) {
      Ranges::of_tasks(call.context.team, element_count(shape_), 1).run(call.context.team, [&](Range part) {
        if (!is_uniform_) return void(std::copy(x + part.begin, x + part.end, out + part.begin));
        const T value = *x;
#pragma omp simd
        for (std::int64_t i = part.begin; i < part.end; ++i) out[i] = value;
      });
    }
    const Ranges tasks = Ranges::of_tasks(call.context.team, shape_[0] * columns_.count(),
                                          indices_.count() * columns_.longest());
    tasks.run(call.context.team, [&](Range strips) {
      for (std::int64_t strip = strips.begin; strip < strips.end; ++strip) {
        apply_updates(call, strip / columns_.count(), columns_[strip % columns_.count()]);
      }
    });
  }

 private:
  static constexpr std::int64_t kColumns = 64;

  void apply_updates(const KernelCall& call, std::int64_t batch, Range columns) const {
    for (std::int64_t position = 0; position < indices_.count(); ++position) {
      const std::optional<std::int64_t> row = indices_.row(call, batch, position);
      if (!row) continue;
      T* const to = call.output<T>(0) + (batch * shape_[1] + *row) * shape_[2] + columns.begin;
      const T* const from =
          call.input<T>(2) + (batch * indices_.count() + position) * shape_[2] + columns.begin;
      if constexpr (std::is_same_v<T, float> && kUpdate == Update::add) {
        if (columns.size() >= kLanes) {
          add_into(to, from, columns.size());
          continue;
        }
      }
#pragma omp simd
      for (std::int64_t j = 0; j < columns.size(); ++j) to[j] = updated<kUpdate>(to[j], from[j]);
    }
  }

  Shape shape_;
  /// Whether the array is one value repeated, as the zeros of a gradient are.
  bool is_uniform_;
  Indices indices_;
  Ranges columns_;
};

KernelPtr bind_take(const KernelSpec& spec) {
  const DType dtype = spec.inputs[0].dtype;
  if (is_half(dtype)) {
    const float nan = std::numeric_limits<float>::quiet_NaN();
    return std::make_unique<Take<std::uint16_t>>(
        spec, dtype == DType::f16 ? float_to_f16(nan) : float_to_bf16(nan));
  }
  // The quiet NaN of an integer type is 0.
  return visit_dtype(dtype, [&]<class T>(T) -> KernelPtr {
    return std::make_unique<Take<Wrapping<T>>>(spec, std::numeric_limits<Wrapping<T>>::quiet_NaN());
  });
}

KernelPtr bind_scatter_add(const KernelSpec& spec) {
  return visit_dtype(spec.inputs[0].dtype,
                     [&]<class T>(T) { return bind_kernel<Scatter<Wrapping<T>, Update::add>>(spec); });
}

KernelPtr bind_scatter(const KernelSpec& spec) {
  const std::string& combine = spec.attributes.text("combine");
  if (combine == "replace") {
    return visit_size(spec.inputs[0].dtype,
                      [&]<class T>(T) { return bind_kernel<Scatter<T, Update::replace>>(spec); });
  }
  return visit_dtype(spec.inputs[0].dtype, [&]<class T>(T) {
    if (combine == "multiply") return bind_kernel<Scatter<Wrapping<T>, Update::multiply>>(spec);
    return combine == "minimum" ? bind_kernel<Scatter<T, Update::minimum>>(spec)
                                : bind_kernel<Scatter<T, Update::maximum>>(spec);
  });
}

}  // namespace
}  // namespace shoal::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::detail::cpu {
namespace {

HWY_EXPORT(bind_take);
HWY_EXPORT(bind_scatter_add);
HWY_EXPORT(bind_scatter);

bool is_indices(std::size_t input, const Layout& /*layout*/) { return input == 1; }

bool is_indices_or_has_whole_rows(std::size_t input, const Layout& layout) {
  return is_indices(input, layout) || layout.shape[2] == 1 || layout.strides[2] == 1;
}

bool is_indices_or_uniform(std::size_t input, const Layout& layout) {
  return is_indices(input, layout) || (input == 0 && layout.collapsed().strides == Shape{0});
}

const Registration kTake({"take", SHOAL_BIND_BEST(bind_take), nullptr, is_indices_or_has_whole_rows});
const Registration kScatterAdd({"scatter_add", SHOAL_BIND_BEST(bind_scatter_add), not_half,
                                is_indices_or_uniform});
const Registration kScatter({"scatter", SHOAL_BIND_BEST(bind_scatter), not_half, is_indices_or_uniform});

}  // namespace
}  // namespace shoal::detail::cpu
#endif
