// Batched matrix products, cut into tiles of the result.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <type_traits>
#include <utility>

#include "backend/cpu/gemm.h"
#include "backend/cpu/ranges.h"
#include "backend/cpu/registry.h"
#include "backend/cpu/strided.h"
#include "backend/cpu/tiling.h"
#include "base/numeric.h"

namespace shoal::detail::cpu {
namespace {

// Threads want many tiles, but every tile packs its operands anew. These sides cost a few percent at most.
constexpr std::int64_t kLongSide = 768;
constexpr std::int64_t kMediumSide = 384;
constexpr std::int64_t kShortSide = 256;
constexpr std::int64_t kSideMultiple = 64;
constexpr std::int64_t kTaskMultiplications = std::int64_t{4} << 20;
/// This many take as long as a pass over one element.
constexpr std::int64_t kMultiplicationsOfElement = 32;

/// A stack of matrices.
struct Operand {
  Layout batch;
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t row_stride;
  std::int64_t column_stride;

  static Operand of(const Layout& layout) {
    const int rank = layout.rank();
    Layout batch = layout;
    batch.shape.resize(rank - 2);
    batch.strides.resize(rank - 2);
    return {batch.collapsed(), layout.shape[rank - 2], layout.shape[rank - 1], layout.strides[rank - 2],
            layout.strides[rank - 1]};
  }

  [[nodiscard]] Operand transposed() const { return {batch, columns, rows, column_stride, row_stride}; }

  [[nodiscard]] std::int64_t start_of(std::int64_t matrix) const { return offset_of(batch, matrix); }
};

struct Operands {
  Operand a;
  Operand b;
  /// Whether `a` comes from the second input and `b` from the first.
  bool swapped = false;
};

/// The same product in the form that runs fastest. Neither change moves an element of the result.
Operands arrange(const KernelSpec& spec, bool takes_dots) {
  Operand a = Operand::of(spec.inputs[0]);
  Operand b = Operand::of(spec.inputs[1]);
  // Matrices that all meet the same `b` are the rows of one tall matrix.
  if (b.batch.strides == Shape{0} && a.columns > 0 && !takes_dots) {
    if (const std::optional<Layout> tall = spec.inputs[0].reshaped({a.batch.size() * a.rows, a.columns})) {
      a = Operand::of(*tall);
      b.batch = a.batch;
    }
  }
  // Vectors run along the rows of the result, so a single column is computed as a row.
  if (b.columns == 1 && !is_half(spec.inputs[1].dtype)) return {b.transposed(), a.transposed(), true};
  return {std::move(a), std::move(b)};
}

/// The product of two vectors would use one lane of the GEMM. Its sum can take another order, unless it may
/// be the batch of one example that a layer with one output gets.
bool are_inner_products(const KernelSpec& spec) {
  constexpr std::int64_t kWidestLayer = 16384;
  const Operand a = Operand::of(spec.inputs[0]);
  const Operand b = Operand::of(spec.inputs[1]);
  return a.rows == 1 && b.columns == 1 && a.column_stride == 1 && b.row_stride == 1 &&
         (spec.inputs[0].rank() > 2 || a.columns > kWidestLayer);
}

/// The tiles for one thread.
Tiling cut_into_tiles(const Operands& operands, bool is_rounded) {
  const Operand& a = operands.a;
  // An `a` that is packed once for each tile across has wide tiles. In bf16, twice as much fits the cache.
  const bool is_packed = a.row_stride == 1 || is_rounded;
  Tiling tiling{{a.rows,
                 is_rounded  ? 2 * kShortSide
                 : is_packed ? kShortSide
                             : kMediumSide,
                 kSideMultiple},
                {operands.b.columns,
                 is_rounded  ? 2 * kLongSide
                 : is_packed ? kLongSide
                             : kShortSide,
                 kSideMultiple}};
  // A lone tile would leave nothing for a device that comes to help.
  if (a.batch.size() * tiling.count() == 1 &&
      a.rows * operands.b.columns * a.columns >= 2 * kTaskMultiplications) {
    Ranges& longer = tiling.rows.longest() >= tiling.columns.longest() ? tiling.rows : tiling.columns;
    const std::int64_t side = longer.longest();
    if (side >= kShortSide) longer = Ranges(side, ceil_div(side, 2), kSideMultiple);
  }
  return tiling;
}

const Bf16Kernel* bf16_kernel_of(const Attributes& attributes) {
  return attributes.find("operands") != nullptr ? &best_bf16_kernel() : nullptr;
}

/// The right operand of an f32 product may have 16 bits; see weight_products.cpp. A third input is added to
/// the result; see compile/accumulation.cpp.
template <class T>
class Matmul final : public Kernel {
 public:
  explicit Matmul(const KernelSpec& spec)
      : in_bf16_(bf16_kernel_of(spec.attributes)),
        accumulates_(spec.inputs.size() > 2),
        right_dtype_(spec.inputs[1].dtype),
        takes_dots_(in_bf16_ == nullptr && !is_half(right_dtype_) && are_inner_products(spec)),
        operands_(arrange(spec, takes_dots_)),
        tiling_(cut_into_tiles(operands_, in_bf16_ != nullptr)) {}

  void run(const KernelCall& call) const override {
    const Team& team = call.context.team;
    const Operand& a = operands_.a;
    const Operand& b = operands_.b;
    const bool swapped = operands_.swapped;
    const bool copies_addend = accumulates_ && call.inputs[2] != call.outputs[0];
    const bool runs_in_order = team.width() == 1;
    const auto right_at = [&](std::int64_t matrix, std::int64_t column) {
      return call.inputs[swapped ? 0 : 1] + (b.start_of(matrix) + column * b.column_stride) * right_bytes_;
    };
    const Tiling tiling = tiling_.for_team(team, a.batch.size(), a.columns);
    const std::int64_t work =
        tiling.rows.longest() * tiling.columns.longest() * std::max<std::int64_t>(a.columns, 16);
    const Ranges stacks = Ranges::of_tasks(team, a.batch.size(), ceil_div(work, kMultiplicationsOfElement));
    team.parallel_for(stacks.count() * tiling.count(), [&](std::int64_t task) {
      const Range matrices = stacks[task / tiling.count()];
      const Range rows = tiling.rows_of(task % tiling.count());
      const Range columns = tiling.columns_of(task % tiling.count());
      for (std::int64_t row = rows.begin; copies_addend && row < rows.end; ++row) {
        const std::int64_t first = row * b.columns + columns.begin;
        std::copy_n(call.input<T>(2) + first, columns.size(), call.output<T>(0) + first);
      }
      for (std::int64_t matrix = matrices.begin; matrix < matrices.end; ++matrix) {
        const std::byte* const next = !runs_in_order              ? nullptr
                                      : matrix + 1 < matrices.end ? right_at(matrix + 1, columns.begin)
                                      : columns.end < b.columns   ? right_at(matrices.begin, columns.end)
                                      : matrices.end < a.batch.size() && tiling.count() == 1
                                          ? right_at(matrices.end, 0)
                                          : nullptr;
        multiply(call.input<T>(swapped ? 1 : 0) + a.start_of(matrix) + rows.begin * a.row_stride,
                 right_at(matrix, columns.begin), next,
                 call.output<T>(0) + (matrix * a.rows + rows.begin) * b.columns + columns.begin, rows.size(),
                 columns.size());
      }
    });
  }

  [[nodiscard]] bool can_overwrite(std::size_t input, std::size_t /*output*/) const override {
    return input == 2;
  }

 private:
  /// `next` is the right operand that this thread takes after this one, or null.
  void multiply(const T* left, const std::byte* right, const std::byte* next, T* result, std::int64_t rows,
                std::int64_t columns) const {
    const Operand& a = operands_.a;
    const Operand& b = operands_.b;
    if constexpr (std::is_same_v<T, float>) {
      if (takes_dots_) {
        *result = dot_product(left, reinterpret_cast<const float*>(right), a.columns);
        return;
      }
      const GemmArgs args{.rows = rows,
                          .columns = columns,
                          .depth = a.columns,
                          .a = {left, a.row_stride, a.column_stride},
                          .b = {right, b.row_stride, b.column_stride, right_dtype_, next},
                          .c = {result, b.columns},
                          .accumulate = accumulates_,
                          .in_bf16 = in_bf16_};
      gemm(args);
    } else {
      for (std::int64_t row = 0; row < rows; ++row) {
        T* const sums = result + row * b.columns;
        std::fill_n(sums, columns, T{0});
        for (std::int64_t step = 0; step < a.columns; ++step) {
          const T factor = left[row * a.row_stride + step * a.column_stride];
          const T* const terms = reinterpret_cast<const T*>(right) + step * b.row_stride;
#pragma omp simd
          for (std::int64_t j = 0; j < columns; ++j) sums[j] += factor * terms[j * b.column_stride];
        }
      }
    }
  }

  const Bf16Kernel* in_bf16_;
  bool accumulates_;
  DType right_dtype_;
  bool takes_dots_;
  Operands operands_;
  Tiling tiling_;
  std::int64_t right_bytes_ = static_cast<std::int64_t>(size_of(right_dtype_));
};

KernelPtr bind_matmul(const KernelSpec& spec) {
  return visit_dtype(spec.inputs[0].dtype,
                     [&]<class T>(T) { return bind_kernel<Matmul<Wrapping<T>>>(spec); });
}

const Registration kMatmul({.op = "matmul",
                            .bind = bind_matmul,
                            .supports = not_half,
                            .reads_strided = [](std::size_t, const Layout&) { return true; }});

const Registration kMatmulAdd({.op = "matmul_add",
                               .bind = bind_matmul,
                               .supports =
                                   [](const Attributes& attributes, const Types& inputs) {
                                     const Shape& result = inputs[2].shape;
                                     return only_f32(attributes, inputs) && result.size() == 2 &&
                                            result[1] > 1 &&
                                            accumulates_last(inputs[0].shape[1], bf16_kernel_of(attributes));
                                   },
                               .reads_strided = [](std::size_t input, const Layout&) { return input < 2; }});

}  // namespace
}  // namespace shoal::detail::cpu
