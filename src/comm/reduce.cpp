#include "comm/reduce.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/denormals.h"
#include "base/numeric.h"

namespace shoal::detail {
namespace {

using Kind = Collective::Kind;

/// Partial results of this many elements stay in the first-level cache.
constexpr std::int64_t kBlock = 512;

/// Where the reduction of one block over the sources [first, last) is: in `space`, or still in its only
/// source.
template <class T, class Combine>
const T* reduce_block(const ReductionSources& sources, int first, int last, std::int64_t begin,
                      std::int64_t count, T* space, Combine combine) {
  if (last - first == 1) return reinterpret_cast<const T*>(sources.data(first)) + begin;
  const std::int64_t split =
      sources.start(first) + pairwise_left_count(sources.start(last) - sources.start(first));
  int middle = first + 1;
  while (sources.start(middle) < split) ++middle;
  std::array<T, kBlock> left_space, right_space;
  const T* left = reduce_block(sources, first, middle, begin, count, left_space.data(), combine);
  const T* right = reduce_block(sources, middle, last, begin, count, right_space.data(), combine);
#pragma omp simd
  for (std::int64_t i = 0; i < count; ++i) space[i] = combine(left[i], right[i]);
  return space;
}

/// T is how an element is stored, and `widen` and `narrow` convert it to and from a number.
template <class T, class Widen, class Narrow>
void reduce_as(Kind kind, const ReductionSources& sources, std::int64_t count, std::byte* result, Widen widen,
               Narrow narrow) {
  const auto reduce = [&](auto combine) {
    for (std::int64_t begin = 0; begin < count; begin += kBlock) {
      const std::int64_t length = std::min(kBlock, count - begin);
      T* block = reinterpret_cast<T*>(result) + begin;
      const T* reduced = reduce_block(sources, 0, sources.count, begin, length, block, combine);
      if (reduced != block) std::copy_n(reduced, length, block);
    }
  };
  using Sum = Wrapping<decltype(widen(T{}))>;
  if (kind == Kind::all_max) {
    reduce([=](T a, T b) { return widen(a) > widen(b) || std::isnan(widen(a)) ? a : b; });
  } else if (kind == Kind::all_min) {
    reduce([=](T a, T b) { return widen(a) < widen(b) || std::isnan(widen(a)) ? a : b; });
  } else {
    reduce([=](T a, T b) { return narrow(static_cast<Sum>(widen(a)) + static_cast<Sum>(widen(b))); });
  }
}

}  // namespace

void reduce_pairwise(Kind kind, DType dtype, const ReductionSources& sources, std::int64_t count,
                     std::byte* result) {
  const FlushDenormals flush;
  if (dtype == DType::bf16) {
    return reduce_as<std::uint16_t>(
        kind, sources, count, result, [](std::uint16_t bits) { return bf16_to_float(bits); },
        [](float value) { return float_to_bf16(value); });
  }
  if (dtype == DType::f16)
    return reduce_as<std::uint16_t>(kind, sources, count, result, f16_to_float, float_to_f16);
  if (dtype == DType::boolean && kind != Kind::all_min) kind = Kind::all_max;
  visit_dtype(dtype, [&]<class T>(T /*tag*/) {
    reduce_as<T>(
        kind, sources, count, result, [](T value) { return value; },
        [](auto value) { return static_cast<T>(value); });
  });
}

void reduce_pairwise(Kind kind, DType dtype, int members, FunctionRef<const std::byte*(int)> source,
                     std::int64_t count, std::byte* result) {
  reduce_pairwise(kind, dtype, {members, source, [](int member) { return std::int64_t{member}; }}, count,
                  result);
}

}  // namespace shoal::detail
