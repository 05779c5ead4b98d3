#pragma once

// What the adapters to the formats' libraries give. Their error callbacks throw, which unwinds through the
// libraries' C frames as their own longjmp would.

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "shoal/array.h"

namespace shoal::detail {

/// The content of an image file.
struct EncodedImage {
  std::string_view content;
  /// Begins each error.
  std::string_view name;
  std::int64_t most_pixels;

  [[nodiscard]] const std::uint8_t* bytes() const {
    return reinterpret_cast<const std::uint8_t*>(content.data());
  }
  [[noreturn]] void damaged(std::string_view reason) const;
  void check_size(std::int64_t height, std::int64_t width) const;
};

/// An image's samples as its file has them, row by row.
struct Raster {
  /// Checks the size before it takes memory.
  Raster(const EncodedImage& file, std::int64_t rows, std::int64_t columns, int samples_per_pixel,
         bool is_deep = false);

  [[nodiscard]] bool has_colour() const { return channels >= 3; }
  [[nodiscard]] bool has_alpha() const { return channels % 2 == 0; }
  /// [height, width], once it is turned as `orientation` says.
  [[nodiscard]] Shape upright_size() const {
    return orientation >= 5 && orientation <= 8 ? Shape{width, height} : Shape{height, width};
  }
  /// The largest sample of `deep` that is no alpha, or 0 for an image of bytes.
  [[nodiscard]] double brightest() const;
  /// For a palette's colours: keeps one channel of the three if all pixels are grey.
  void drop_unused_colour();

  std::int64_t height, width;
  /// Grey or RGB, and then perhaps alpha, which is not premultiplied.
  int channels;
  /// One of the two is empty. In `deep`, for more than 8 bits, alpha goes from 0 to 1.
  std::vector<std::uint8_t> samples;
  std::vector<float> deep;
  /// As EXIF numbers them, from 1 for upright to 8.
  int orientation = 1;
};

Raster read_bmp(const EncodedImage& file);
Raster read_gif(const EncodedImage& file);
Raster read_jpeg(const EncodedImage& file);
Raster read_png(const EncodedImage& file);
Raster read_tiff(const EncodedImage& file);
Raster read_webp(const EncodedImage& file);

/// From a file's EXIF data, or else from its XMP packet. Either may be empty.
int orientation_in(std::string_view exif, std::string_view xmp);

/// How many bytes of a file `is_image` needs.
inline constexpr std::size_t kImageSignatureBytes = 18;
bool is_image(std::string_view start);
/// In whichever format the content is.
Raster read_raster(const EncodedImage& file);

/// The white of 8, 10, 12, 14 or 16 bits, or of floats, that samples up to `brightest` need.
double white_level_for(double brightest);
/// u8 [height, width, channels], upright. See `data::decode_image`.
Array pixels_of(const Raster& raster, int channels, double white_level);

}  // namespace shoal::detail
