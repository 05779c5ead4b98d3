// Batched matrix products, cut into tiles of the result.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <type_traits>
#include <utility>

#include "backend/cpu/bf16_pairs.h"
#include "backend/cpu/gemm.h"
#include "backend/cpu/ranges.h"
#include "backend/cpu/registry.h"
#include "backend/cpu/strided.h"
#include "base/numeric.h"

namespace shoal::detail::cpu {
namespace {

// Threads want many tiles, but every tile packs its operands anew. These sides cost a few percent at most.
constexpr std::int64_t kLongSide = 768;
constexpr std::int64_t kMediumSide = 384;
constexpr std::int64_t kShortSide = 256;
constexpr std::int64_t kSideMultiple = 64;
constexpr std::int64_t kTaskMultiplications = std::int64_t{4} << 20;
// Whole matrices share no packing, so they can be dealt out in smaller tasks.
constexpr std::int64_t kBatchTaskMultiplications = kTaskMultiplications / 4;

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
Operands arrange(const KernelSpec& spec) {
  Operand a = Operand::of(spec.inputs[0]);
  Operand b = Operand::of(spec.inputs[1]);
  // Matrices that all meet the same `b` are the rows of one tall matrix.
  if (b.batch.strides == Shape{0} && a.columns > 0) {
    if (const std::optional<Layout> tall = spec.inputs[0].reshaped({a.batch.size() * a.rows, a.columns})) {
      a = Operand::of(*tall);
      b.batch = a.batch;
    }
  }
  // Vectors run along the rows of the result, so a single column is computed as a row.
  if (b.columns == 1 && !is_half(spec.inputs[1].dtype)) return {b.transposed(), a.transposed(), true};
  return {std::move(a), std::move(b)};
}

struct Tiling {
  Ranges matrices;
  Ranges rows;
  Ranges columns;
};

Tiling cut_into_tiles(const Operands& operands) {
  const Operand& a = operands.a;
  // A transposed `a` is packed once for each tile across, so its tiles are wide.
  const bool transposed = a.row_stride == 1;
  Ranges rows(a.rows, transposed ? kShortSide : kMediumSide, kSideMultiple);
  Ranges columns(operands.b.columns, transposed ? kLongSide : kShortSide, kSideMultiple);
  const std::int64_t work = rows.longest() * columns.longest() * std::max<std::int64_t>(a.columns, 16);
  // A lone tile would leave a second thread idle.
  if (a.batch.size() * rows.count() * columns.count() == 1 && work >= 2 * kTaskMultiplications) {
    Ranges& longer = rows.longest() >= columns.longest() ? rows : columns;
    const std::int64_t side = longer.longest();
    if (side >= kShortSide) longer = Ranges(side, ceil_div(side, 2), kSideMultiple);
  }
  return {Ranges(a.batch.size(), kBatchTaskMultiplications / work), rows, columns};
}

/// The right operand of an f32 product may have 16 bits; see weight_products.cpp.
template <class T>
class Matmul final : public Kernel {
 public:
  explicit Matmul(const KernelSpec& spec, bool paired = false)
      : operands_(arrange(spec)),
        tiling_(cut_into_tiles(operands_)),
        paired_(paired),
        right_dtype_(spec.inputs[1].dtype) {}

  void run(const KernelCall& call) const override {
    const Operand& a = operands_.a;
    const Operand& b = operands_.b;
    const bool swapped = operands_.swapped;
    const std::int64_t tiles = tiling_.rows.count() * tiling_.columns.count();
    call.context.team.parallel_for(tiling_.matrices.count() * tiles, [&](std::int64_t task) {
      const Range matrices = tiling_.matrices[task / tiles];
      const Range rows = tiling_.rows[task % tiles / tiling_.columns.count()];
      const Range columns = tiling_.columns[task % tiling_.columns.count()];
      for (std::int64_t matrix = matrices.begin; matrix < matrices.end; ++matrix) {
        micro_kernel(call.input<T>(swapped ? 1 : 0) + a.start_of(matrix) + rows.begin * a.row_stride,
                     call.inputs[swapped ? 0 : 1] +
                         (b.start_of(matrix) + columns.begin * b.column_stride) * right_bytes_,
                     call.output<T>(0) + (matrix * a.rows + rows.begin) * b.columns + columns.begin,
                     rows.size(), columns.size());
      }
    });
  }

 private:
  void micro_kernel(const T* left, const std::byte* right, T* result, std::int64_t rows,
                    std::int64_t columns) const {
    const Operand& a = operands_.a;
    const Operand& b = operands_.b;
    if constexpr (std::is_same_v<T, float>) {
      const GemmArgs args{.rows = rows,
                          .columns = columns,
                          .depth = a.columns,
                          .a = {left, a.row_stride, a.column_stride},
                          .b = {right, b.row_stride, b.column_stride, right_dtype_},
                          .c = {result, b.columns},
                          .paired = paired_};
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

  Operands operands_;
  Tiling tiling_;
  bool paired_;
  DType right_dtype_;
  std::int64_t right_bytes_ = static_cast<std::int64_t>(size_of(right_dtype_));
};

/// Rounds f32 operands to bf16 in scratch memory, and sums their products in f32.
class RoundedMatmul final : public Kernel {
 public:
  explicit RoundedMatmul(const KernelSpec& spec)
      : a_(spec.inputs[0], spec.inputs[0].rank() - 1),
        b_(spec.inputs[1], spec.inputs[1].rank() - 2),
        product_({spec.op, {}, {a_.layout(), b_.layout()}, spec.outputs}, true) {}

  [[nodiscard]] std::size_t scratch_bytes() const override { return a_.bytes() + b_.bytes(); }

  void run(const KernelCall& call) const override {
    std::byte* const b = call.scratch + a_.bytes();
    a_.pack(call.context.team, call.input<float>(0), reinterpret_cast<float*>(call.scratch));
    b_.pack(call.context.team, call.input<float>(1), reinterpret_cast<float*>(b));
    product_.run({std::array<const std::byte*, 2>{call.scratch, b}, call.outputs, nullptr, call.context});
  }

 private:
  Bf16Pairs a_, b_;
  Matmul<float> product_;
};

KernelPtr bind_matmul(const KernelSpec& spec) {
  if (spec.attributes.find("operands") != nullptr) return bind_kernel<RoundedMatmul>(spec);
  return visit_dtype(spec.inputs[0].dtype,
                     [&]<class T>(T) { return bind_kernel<Matmul<Wrapping<T>>>(spec); });
}

const Registration kMatmul({.op = "matmul",
                            .bind = bind_matmul,
                            .supports = not_half,
                            .reads_strided = [](std::size_t, const Layout&) { return true; }});

}  // namespace
}  // namespace shoal::detail::cpu
