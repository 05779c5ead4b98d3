// Random changes to training images. The arithmetic is on integers, so every machine gives the same pixels.

#include <algorithm>
#include <numeric>

#include "base/fail.h"
#include "data/permutation.h"
#include "shoal/images.h"

namespace shoal::data {
namespace {

using Pixels = std::span<std::uint8_t>;

/// A factor of 1.
constexpr std::int64_t kUnit = 256;

struct ImageSize {
  std::int64_t height, width, channels;
};

/// One example's random choices. Each has a number of its own, so that one kind does not change another's.
struct Dice {
  std::uint64_t seed;

  /// From `-reach` to `reach`.
  [[nodiscard]] std::int64_t around_zero(int choice, std::int64_t reach) const {
    return static_cast<std::int64_t>(detail::mix(seed + choice) % static_cast<std::uint64_t>(2 * reach + 1)) -
           reach;
  }
  [[nodiscard]] bool heads(int choice) const { return detail::mix(seed + choice) % 2 == 1; }
};

void crop_and_flip(Pixels from, Pixels to, const ImageSize& size, const Augmentation& kinds, Dice dice) {
  constexpr std::int64_t kMargin = 8;
  const std::int64_t down = kinds.crop ? dice.around_zero(0, size.height / kMargin) : 0;
  const std::int64_t across = kinds.crop ? dice.around_zero(1, size.width / kMargin) : 0;
  const bool mirrors = kinds.flip && dice.heads(2);
  auto next = to.begin();
  for (std::int64_t y = 0; y < size.height; ++y) {
    const std::int64_t row = std::clamp<std::int64_t>(y + down, 0, size.height - 1);
    for (std::int64_t x = 0; x < size.width; ++x) {
      const std::int64_t column =
          std::clamp<std::int64_t>((mirrors ? size.width - 1 - x : x) + across, 0, size.width - 1);
      next = std::copy_n(from.begin() + (row * size.width + column) * size.channels, size.channels, next);
    }
  }
}

void change_colour(Pixels image, std::int64_t channels, Dice dice) {
  constexpr std::int64_t kReach = kUnit / 4;
  const std::int64_t brightness = kUnit + dice.around_zero(3, kReach);
  const std::int64_t contrast = kUnit + dice.around_zero(4, kReach);
  const std::int64_t saturation = kUnit + dice.around_zero(5, kReach);
  const auto mean_of = [](Pixels samples) {
    return std::reduce(samples.begin(), samples.end(), std::int64_t{0}) / std::ssize(samples);
  };
  const std::int64_t mean = mean_of(image);
  for (std::int64_t at = 0; at < std::ssize(image); at += channels) {
    const Pixels pixel = image.subspan(at, channels);
    const std::int64_t grey = mean_of(pixel);
    for (std::uint8_t& sample : pixel) {
      const std::int64_t saturated = grey * kUnit + (sample - grey) * saturation;
      const std::int64_t contrasted = mean * kUnit * kUnit + (saturated - mean * kUnit) * contrast;
      constexpr std::int64_t kScale = kUnit * kUnit * kUnit;
      sample = static_cast<std::uint8_t>(
          std::clamp<std::int64_t>((contrasted * brightness + kScale / 2) / kScale, 0, 255));
    }
  }
}

}  // namespace

Source<Examples> augment(Source<Examples> source, const Augmentation& kinds) {
  if (!kinds.crop && !kinds.flip && !kinds.colour) return source;
  const Array first = source.read(std::vector<std::int64_t>{0}).inputs;
  if (first.dtype() != DType::u8 || first.ndim() != 4 || first.size() == 0) {
    detail::fail("augmentation is for images of bytes, and these examples are {}{}. Leave it out.",
                 name_of(first.dtype()), to_string(Shape(first.shape().begin() + 1, first.shape().end())));
  }
  const ImageSize size{first.shape(1), first.shape(2), first.shape(3)};
  // Without a fingerprint, a resume compares a sample of the examples.
  if (!source.fingerprint.empty())
    source.fingerprint += fmt::format("{}{}{}", kinds.crop ? " crop" : "", kinds.flip ? " flip" : "",
                                      kinds.colour ? " colour" : "");
  source.draw = [plain = source, size, kinds](Indices indices, Seeds seeds) {
    Examples batch = plain.draw ? plain.draw(indices, seeds) : plain.read(indices);
    std::vector<std::uint8_t> originals = batch.inputs.to_vector<std::uint8_t>();
    batch.inputs = Array::build(DType::u8, batch.inputs.shape(), [&](std::span<std::byte> bytes) {
      const auto each = static_cast<std::size_t>(size.height * size.width * size.channels);
      for (std::size_t i = 0; i < indices.size(); ++i) {
        const Pixels image(reinterpret_cast<std::uint8_t*>(bytes.data()) + i * each, each);
        crop_and_flip(Pixels(originals).subspan(i * each, each), image, size, kinds, {seeds[i]});
        if (kinds.colour) change_colour(image, size.channels, {seeds[i]});
      }
    });
    return batch;
  };
  return source;
}

}  // namespace shoal::data
