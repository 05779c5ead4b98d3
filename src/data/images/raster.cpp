// From the samples of any format to a model's pixels.

#include "data/images/raster.h"

#include <algorithm>
#include <cmath>
#include <memory>

#include <libexif/exif-data.h>

#include "base/fail.h"

namespace shoal::detail {
namespace {

using namespace std::string_view_literals;

constexpr int kWhite = 255;

/// ITU-R 601, in the fixed point that Pillow uses.
int luma_of(int red, int green, int blue) {
  return (red * 19595 + green * 38470 + blue * 7471 + 0x8000) >> 16;
}

std::vector<std::uint8_t> bytes_of_deep(const Raster& raster, double white_level) {
  std::vector<std::uint8_t> samples(raster.deep.size());
  for (std::size_t i = 0; i < samples.size(); ++i) {
    const bool is_alpha = raster.has_alpha() && (i + 1) % raster.channels == 0;
    const double value = raster.deep[i] * (is_alpha ? kWhite : kWhite / white_level);
    samples[i] = value > 0 ? static_cast<std::uint8_t>(std::lround(std::min<double>(value, kWhite))) : 0;
  }
  return samples;
}

/// What shows through transparent parts: black, unless the drawing is too dark to be seen on that.
int ground_for(std::span<const std::uint8_t> samples, int channels) {
  constexpr std::int64_t kDark = 64;
  std::int64_t light = 0;
  std::int64_t ink = 0;
  for (std::size_t at = 0; at < samples.size(); at += channels) {
    const int alpha = samples[at + channels - 1];
    light += alpha * std::ranges::max(samples.subspan(at, channels - 1));
    ink += alpha;
  }
  return light < kDark * ink ? kWhite : 0;
}

/// Where in the stored image the upright one starts, and the steps along its rows and down its columns.
struct Walk {
  std::int64_t height, width, start, across, down;
};

Walk upright_walk(const Raster& raster) {
  const int turn = raster.orientation;
  const bool mirrors_x = turn == 2 || turn == 3 || turn == 7 || turn == 8;
  const bool mirrors_y = turn == 3 || turn == 4 || turn == 6 || turn == 7;
  const std::int64_t start =
      (mirrors_x ? raster.width - 1 : 0) + (mirrors_y ? (raster.height - 1) * raster.width : 0);
  const std::int64_t along_x = mirrors_x ? -1 : 1;
  const std::int64_t along_y = mirrors_y ? -raster.width : raster.width;
  if (turn >= 5 && turn <= 8) return {raster.width, raster.height, start, along_y, along_x};
  return {raster.height, raster.width, start, along_x, along_y};
}

}  // namespace

void EncodedImage::damaged(std::string_view reason) const {
  fail<DataLoss>("{}: the image cannot be decoded: {}. Replace or remove it.", name, reason);
}

void EncodedImage::check_size(std::int64_t height, std::int64_t width) const {
  if (height >= 1 && width >= 1 && height <= most_pixels / width) return;
  fail("{}: the image is {} by {}, and the limits are 1 and {} pixels. Scale it.", name, height, width,
       most_pixels);
}

Raster::Raster(const EncodedImage& file, std::int64_t rows, std::int64_t columns, int samples_per_pixel,
               bool is_deep)
    : height(rows), width(columns), channels(samples_per_pixel) {
  file.check_size(height, width);
  const auto count = static_cast<std::size_t>(height * width * channels);
  is_deep ? deep.resize(count) : samples.resize(count);
}

double Raster::brightest() const {
  float most = 0;
  for (std::size_t i = 0; i < deep.size(); ++i) {
    if ((!has_alpha() || (i + 1) % channels != 0) && std::isfinite(deep[i])) most = std::max(most, deep[i]);
  }
  return most;
}

void Raster::drop_unused_colour() {
  for (std::size_t at = 0; at < samples.size(); at += channels) {
    if (samples[at] != samples[at + 1] || samples[at] != samples[at + 2]) return;
  }
  std::size_t kept = 0;
  for (std::size_t at = 0; at < samples.size(); at += channels) {
    samples[kept++] = samples[at];
    if (has_alpha()) samples[kept++] = samples[at + 3];
  }
  samples.resize(kept);
  channels -= 2;
}

int orientation_in(std::string_view exif, std::string_view xmp) {
  constexpr std::string_view kExifHeader = "Exif\0\0"sv;
  if (!exif.empty()) {
    const std::string block = std::string(exif.starts_with(kExifHeader) ? "" : kExifHeader).append(exif);
    const std::unique_ptr<ExifData, void (*)(ExifData*)> data(
        exif_data_new_from_data(reinterpret_cast<const unsigned char*>(block.data()),
                                static_cast<unsigned>(block.size())),
        exif_data_unref);
    const ExifEntry* entry =
        data ? exif_content_get_entry(data->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION) : nullptr;
    if (entry != nullptr && entry->format == EXIF_FORMAT_SHORT && entry->size >= 2)
      return exif_get_short(entry->data, exif_data_get_byte_order(data.get()));
    if (entry != nullptr && entry->format == EXIF_FORMAT_LONG && entry->size >= 4)
      return static_cast<int>(
          std::min(exif_get_long(entry->data, exif_data_get_byte_order(data.get())), ExifLong{9}));
  }
  for (const std::string_view key : {"tiff:Orientation=\"", "tiff:Orientation>"}) {
    if (const std::size_t at = xmp.find(key); at != std::string_view::npos && at + key.size() < xmp.size())
      return xmp[at + key.size()] - '0';
  }
  return 1;
}

double white_level_for(double brightest) {
  // Floats go from 0 to about 1, and a mask numbers a few regions.
  if (constexpr double kFew = 64; brightest < kFew) return std::max(brightest, 1.0);
  for (const double level : {255, 1023, 4095, 16383, 65535}) {
    if (brightest <= level) return level;
  }
  return brightest;
}

Array pixels_of(const Raster& raster, int channels, double white_level) {
  const std::vector<std::uint8_t> narrowed = bytes_of_deep(raster, white_level);
  const std::span<const std::uint8_t> samples = raster.deep.empty() ? raster.samples : narrowed;
  const Walk walk = upright_walk(raster);
  const Shape shape{walk.height, walk.width, channels};
  if (raster.orientation == 1 && raster.channels == channels)
    return Array::from_bytes(DType::u8, shape, std::as_bytes(samples));
  const int ground = raster.has_alpha() ? ground_for(samples, raster.channels) : 0;
  return Array::build(DType::u8, shape, [&](std::span<std::byte> bytes) {
    auto next = bytes.begin();
    for (std::int64_t y = 0; y < walk.height; ++y) {
      for (std::int64_t x = 0; x < walk.width; ++x) {
        const std::uint8_t* pixel =
            &samples[(walk.start + y * walk.down + x * walk.across) * raster.channels];
        const int alpha = raster.has_alpha() ? pixel[raster.channels - 1] : kWhite;
        const auto shown = [&](int channel) {
          return (pixel[raster.has_colour() ? channel : 0] * alpha + ground * (kWhite - alpha) + kWhite / 2) /
                 kWhite;
        };
        if (channels == 1) {
          *next++ = static_cast<std::byte>(luma_of(shown(0), shown(1), shown(2)));
        } else {
          for (int channel = 0; channel < channels; ++channel)
            *next++ = static_cast<std::byte>(shown(channel));
        }
      }
    }
  });
}

}  // namespace shoal::detail
