#include "backend/cpu/bf16_pairs.h"

#include <bit>
#include <utility>

#include "backend/cpu/ranges.h"
#include "backend/cpu/simd.h"
#include "backend/cpu/strided.h"
#include "runtime/kernel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/bf16_pairs.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shoal::detail::cpu::HWY_NAMESPACE {
namespace {

constexpr hn::RebindToUnsigned<FloatTag> kWords;

/// `float_to_bf16`, with the result in the upper half of each word and any bits in the lower.
HWY_INLINE auto rounded(Floats x) {
  const auto bits = hn::BitCast(kWords, x);
  const auto to_even =
      hn::Add(hn::And(hn::ShiftRight<16>(bits), hn::Set(kWords, 1U)), hn::Set(kWords, 0x7FFFU));
  return hn::IfThenElse(hn::RebindMask(kWords, hn::IsNaN(x)), hn::Set(kWords, 0x7FC00000U),
                        hn::Add(bits, to_even));
}

/// The first `partners` of the `count` terms have one, `distance` elements further on.
void pack_run(const float* terms, std::int64_t stride, std::int64_t count, std::int64_t distance,
              std::int64_t partners, float* words) {
  const std::int64_t in_vectors = stride == 1 ? partners : 0;
  for_each_vector(in_vectors, [=](std::int64_t i, auto lanes) HWY_ATTR {
    const auto upper = hn::And(rounded(lanes.load(terms + distance + i)), hn::Set(kWords, 0xFFFF0000U));
    lanes.store(hn::BitCast(kFloats, hn::Or(upper, hn::ShiftRight<16>(rounded(lanes.load(terms + i))))),
                words + i);
  });
  for (std::int64_t i = in_vectors; i < count; ++i) {
    const std::uint32_t upper = i < partners ? float_to_bf16(terms[i * stride + distance]) : 0;
    words[i] = std::bit_cast<float>(upper << 16 | float_to_bf16(terms[i * stride]));
  }
}

}  // namespace
}  // namespace shoal::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::detail::cpu {
namespace {

void swap_last_axes(Layout& layout) {
  std::swap(layout.shape.back(), layout.shape[layout.rank() - 2]);
  std::swap(layout.strides.back(), layout.strides[layout.rank() - 2]);
}

}  // namespace

HWY_EXPORT(pack_run);

Bf16Pairs::Bf16Pairs(const Layout& source, int depth_axis)
    : runs_(source), depth_(source.shape[depth_axis]), depth_stride_(source.strides[depth_axis]) {
  const bool transposed = source.strides.back() != 1 && source.strides[source.rank() - 2] == 1;
  runs_along_depth_ = transposed != (depth_axis == source.rank() - 1);
  runs_.shape[depth_axis] = ceil_div(depth_, 2);
  if (transposed) swap_last_axes(runs_);
  layout_ = Layout::dense({DType::f32, runs_.shape});
  if (transposed) swap_last_axes(layout_);
  length_ = runs_.shape.back();
  stride_ = runs_.strides.back();
  runs_.shape.pop_back();
  runs_.strides.pop_back();
}

std::size_t Bf16Pairs::bytes() const { return round_up(layout_.size() * sizeof(float), kAlignment); }

void Bf16Pairs::pack(const Team& team, const float* source, float* words) const {
  const std::int64_t half = ceil_div(depth_, 2);
  const auto pack = HWY_DYNAMIC_DISPATCH(pack_run);
  Ranges::of_tasks(runs_.size(), length_).run(team, [&](Range runs) {
    for (std::int64_t run = runs.begin; run < runs.end; ++run) {
      // With an odd depth, the last term of the first half has no partner.
      const std::int64_t partners =
          runs_along_depth_ ? depth_ - half : (run % half + half < depth_ ? length_ : 0);
      pack(source + offset_of(runs_, run), stride_, length_, half * depth_stride_, partners,
           words + run * length_);
    }
  });
}

}  // namespace shoal::detail::cpu
#endif
