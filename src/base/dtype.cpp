#include "shoal/dtype.h"

#include <algorithm>
#include <array>

namespace shoal {
namespace {

struct DTypeInfo {
  std::string_view name;
  std::size_t size;
};

constexpr std::array<DTypeInfo, 9> kDTypes{{{"bool", 1},
                                            {"u8", 1},
                                            {"u32", 4},
                                            {"i32", 4},
                                            {"i64", 8},
                                            {"bf16", 2},
                                            {"f16", 2},
                                            {"f32", 4},
                                            {"f64", 8}}};

}  // namespace

std::string_view name_of(DType dtype) { return kDTypes.at(static_cast<std::size_t>(dtype)).name; }

std::size_t size_of(DType dtype) { return kDTypes.at(static_cast<std::size_t>(dtype)).size; }

DType promote_types(DType a, DType b) {
  // The enumerators ascend the lattice, apart from two pairs in which neither holds the other.
  const auto [low, high] = std::minmax(a, b);
  if (low == DType::u32 && high == DType::i32) return DType::i64;
  if (low == DType::bf16 && high == DType::f16) return DType::f32;
  return high;
}

}  // namespace shoal
