#include "base/numeric.h"

namespace shoal::detail {
namespace {

constexpr std::uint32_t kHalfSign = 0x8000;
constexpr std::uint32_t kHalfInfinity = 0x7C00;
constexpr std::uint32_t kHalfQuietNan = 0x7E00;
constexpr std::uint32_t kSmallestNormalHalf = 0x400;
constexpr std::uint32_t kFloatInfinity = 0x7F800000;
constexpr int kDroppedBits = 13;
constexpr std::uint32_t kExponentShift = (127U - 15U) << 23;

}  // namespace

float f16_to_float(std::uint16_t bits) {
  const std::uint32_t magnitude = bits & (kHalfSign - 1);
  float value = std::bit_cast<float>((magnitude << kDroppedBits) + kExponentShift);
  if (magnitude >= kHalfInfinity) value = std::bit_cast<float>((magnitude << kDroppedBits) | kFloatInfinity);
  if (magnitude < kSmallestNormalHalf) value = static_cast<float>(magnitude) * 0x1p-24F;
  return (bits & kHalfSign) != 0 ? -value : value;
}

std::uint16_t float_to_f16(float value) {
  const float magnitude = std::fabs(value);
  std::uint32_t half = 0;
  if (std::isnan(value)) {
    half = kHalfQuietNan;
  } else if (magnitude >= 65520.0F) {
    half = kHalfInfinity;
  } else if (magnitude < 0x1p-14F) {
    half = static_cast<std::uint32_t>(std::nearbyint(magnitude * 0x1p24F));
  } else {
    const std::uint32_t bits = std::bit_cast<std::uint32_t>(magnitude) - kExponentShift;
    half = (bits + 0xFFFU + ((bits >> kDroppedBits) & 1U)) >> kDroppedBits;
  }
  return static_cast<std::uint16_t>(std::signbit(value) ? half | kHalfSign : half);
}

}  // namespace shoal::detail
