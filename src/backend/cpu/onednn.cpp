// The only file that includes oneDNN. It uses the BLAS-like entry, which versions 2 and 3 share.

#include "backend/cpu/onednn.h"

#include <cstdint>
#include <optional>

#include <omp.h>
#include <oneapi/dnnl/dnnl.h>

#include "backend/cpu/instruction.h"
#include "base/fail.h"

namespace shoal::detail::cpu {
namespace {

constexpr std::int64_t kSmallestDepth = 256;
// Where rows * columns / (rows + columns) is less, oneDNN does not pack, and long strides cost it a quarter.
constexpr std::int64_t kSmallestReuse = 270;

/// With the 32 registers of AVX-512, `multiply` is ahead at every size. For Arm, oneDNN has no tuned kernel.
bool can_be_faster() {
#if defined(__x86_64__)
  return instruction_set() != "AVX-512";
#else
  return false;
#endif
}

/// Keeps oneDNN from starting an OpenMP team that would fight the devices for their cores. The setting
/// belongs to the thread, which may be the user's, so it is put back.
class WithoutOpenMp {
 public:
  WithoutOpenMp() : saved_(omp_get_max_threads()) { omp_set_num_threads(1); }
  WithoutOpenMp(const WithoutOpenMp&) = delete;
  WithoutOpenMp& operator=(const WithoutOpenMp&) = delete;
  ~WithoutOpenMp() { omp_set_num_threads(saved_); }

 private:
  int saved_;
};

struct BlasOperand {
  char transposed;
  std::int64_t leading;
};

std::optional<BlasOperand> blas_operand(std::int64_t rows, Axis down, std::int64_t columns, Axis across) {
  if (across.stride() == 1 && down.stride() >= columns) return BlasOperand{'N', down.stride()};
  if (down.stride() == 1 && across.stride() >= rows) return BlasOperand{'T', across.stride()};
  return std::nullopt;
}

std::optional<BlasOperand> left_of(const Product& product) {
  return blas_operand(product.rows, product.a.rows, product.depth, product.a.depth);
}

std::optional<BlasOperand> right_of(const Product& product) {
  return blas_operand(product.depth, product.b.depth, product.columns, product.b.column_stride);
}

}  // namespace

bool is_large_enough_for_onednn(std::int64_t rows, std::int64_t columns, std::int64_t depth) {
  return depth >= kSmallestDepth && rows * columns >= kSmallestReuse * (rows + columns) && can_be_faster();
}

bool suits_onednn(const Product& product) {
  return !product.paired && is_large_enough_for_onednn(product.rows, product.columns, product.depth) &&
         left_of(product) && right_of(product) && product.c.rows.stride() >= product.columns;
}

void limit_onednn(bool keep_avx2) {
  // It refuses once it has run, which only the user's own code can have made it do.
  dnnl_set_max_cpu_isa(keep_avx2 ? dnnl_cpu_isa_avx2 : dnnl_cpu_isa_sse41);
}

void multiply_with_onednn(const Product& product) {
  const std::optional<BlasOperand> a = left_of(product);
  const std::optional<BlasOperand> b = right_of(product);
  if (!a || !b) fail<Error>("internal error: oneDNN cannot read the operands of this product");
  const WithoutOpenMp single_threaded;
  const dnnl_status_t status =
      dnnl_sgemm(a->transposed, b->transposed, product.rows, product.columns, product.depth, 1.0F,
                 product.a.data, a->leading, product.b.data, b->leading, product.accumulate ? 1.0F : 0.0F,
                 product.c.data, product.c.rows.stride());
  if (status != dnnl_success) {
    fail<Error>("matmul: oneDNN failed on [{0}, {1}] x [{1}, {2}] with status {3}{4}.", product.rows,
                product.depth, product.columns, static_cast<int>(status),
                status == dnnl_out_of_memory ? ": it is out of memory. Use a smaller batch or model" : "");
  }
}

}  // namespace shoal::detail::cpu
