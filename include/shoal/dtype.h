#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>

namespace shoal {

enum class DType : std::uint8_t { boolean, u8, u32, i32, i64, bf16, f16, f32, f64 };

/// "f32", "bool" and so on.
std::string_view name_of(DType dtype);

/// Bytes per element. A boolean is one byte that holds 0 or 1.
std::size_t size_of(DType dtype);

constexpr bool is_floating(DType dtype) { return dtype >= DType::bf16; }
constexpr bool is_integer(DType dtype) { return dtype != DType::boolean && !is_floating(dtype); }

/// The dtype in which `a` and `b` are combined, by JAX's lattice.
DType promote_types(DType a, DType b);

/// The dtype that stores T exactly. bf16 and f16 have no C++ type: read and write them through float.
template <class T>
constexpr DType dtype_of() {
  if constexpr (std::is_same_v<T, bool>) {
    return DType::boolean;
  } else if constexpr (std::is_same_v<T, std::uint8_t>) {
    return DType::u8;
  } else if constexpr (std::is_same_v<T, std::uint32_t>) {
    return DType::u32;
  } else if constexpr (std::is_same_v<T, std::int32_t>) {
    return DType::i32;
  } else if constexpr (std::is_same_v<T, std::int64_t>) {
    return DType::i64;
  } else if constexpr (std::is_same_v<T, float>) {
    return DType::f32;
  } else {
    static_assert(std::is_same_v<T, double>,
                  "use bool, uint8_t, uint32_t, int32_t, int64_t, float or double");
    return DType::f64;
  }
}

}  // namespace shoal
