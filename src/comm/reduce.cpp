#include "comm/reduce.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/numeric.h"

namespace shoal::detail {
namespace {

/// Partial results of this many elements stay in the first-level cache.
constexpr std::int64_t kBlock = 512;

template <class T>
class BlockReduction {
 public:
  BlockReduction(Collective::Kind kind, FunctionRef<const std::byte*(int)> source, std::int64_t begin,
                 std::int64_t count)
      : kind_(kind), source_(source), begin_(begin), count_(count) {}

  /// Where the reduction over members [first, first + members) is: in `space`, or still in its only source.
  const T* over(int first, int members, T* space) const {
    if (members == 1) return reinterpret_cast<const T*>(source_(first)) + begin_;
    std::array<T, kBlock> right_space;
    const auto half = static_cast<int>(pairwise_left_count(members));
    const T* left = over(first, half, space);
    const T* right = over(first + half, members - half, right_space.data());
    if (kind_ == Collective::Kind::all_max) {
      std::transform(left, left + count_, right, space,
                     [](T a, T b) { return a > b || std::isnan(a) ? a : b; });
    } else if (kind_ == Collective::Kind::all_min) {
      std::transform(left, left + count_, right, space,
                     [](T a, T b) { return a < b || std::isnan(a) ? a : b; });
    } else {
      std::transform(left, left + count_, right, space, [](T a, T b) {
        return static_cast<T>(static_cast<Wrapping<T>>(a) + static_cast<Wrapping<T>>(b));
      });
    }
    return space;
  }

 private:
  Collective::Kind kind_;
  FunctionRef<const std::byte*(int)> source_;
  std::int64_t begin_;
  std::int64_t count_;
};

}  // namespace

void reduce_pairwise(Collective::Kind kind, DType dtype, int members,
                     FunctionRef<const std::byte*(int)> source, std::int64_t count, std::byte* result) {
  visit_dtype(dtype, [&]<class T>(T /*tag*/) {
    for (std::int64_t begin = 0; begin < count; begin += kBlock) {
      const std::int64_t length = std::min(kBlock, count - begin);
      T* block = reinterpret_cast<T*>(result) + begin;
      const T* reduced = BlockReduction<T>(kind, source, begin, length).over(0, members, block);
      if (reduced != block) std::copy_n(reduced, length, block);
    }
  });
}

}  // namespace shoal::detail
