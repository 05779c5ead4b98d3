#include <algorithm>
#include <cmath>

#include <stb_image_resize.h>

#include "base/fail.h"
#include "data/images/raster.h"
#include "io/limits.h"
#include "shoal/images.h"

namespace shoal::data {
namespace {

struct Picture {
  std::vector<std::uint8_t> pixels;
  std::int64_t height, width, channels;

  [[nodiscard]] Picture resized(std::int64_t rows, std::int64_t columns, ImageFilter filter) const {
    if (rows == height && columns == width) return *this;
    // Pillow rounds between the two directions, and trained weights notice that in smooth pictures.
    if (filter != ImageFilter::usual && rows != height && columns != width)
      return resized(height, columns, filter).resized(rows, columns, filter);
    Picture result{std::vector<std::uint8_t>(rows * columns * channels), rows, columns, channels};
    const stbir_filter kernel = filter == ImageFilter::bicubic    ? STBIR_FILTER_CATMULLROM
                                : filter == ImageFilter::bilinear ? STBIR_FILTER_TRIANGLE
                                                                  : STBIR_FILTER_DEFAULT;
    if (stbir_resize_uint8_generic(pixels.data(), static_cast<int>(width), static_cast<int>(height), 0,
                                   result.pixels.data(), static_cast<int>(columns), static_cast<int>(rows), 0,
                                   static_cast<int>(channels), STBIR_ALPHA_CHANNEL_NONE, 0, STBIR_EDGE_CLAMP,
                                   kernel, STBIR_COLORSPACE_LINEAR, nullptr) == 0)
      throw std::bad_alloc();
    return result;
  }

  /// See `ImageFit::rounds_offset`.
  [[nodiscard]] Picture centre(std::int64_t rows, std::int64_t columns, bool rounds_offset) const {
    const auto offset = [&](std::int64_t spare) {
      return spare / 2 + (rounds_offset && spare % 4 == 3 ? 1 : 0);
    };
    Picture result{{}, rows, columns, channels};
    for (std::int64_t row = 0; row < rows; ++row) {
      const auto first =
          pixels.begin() + ((offset(height - rows) + row) * width + offset(width - columns)) * channels;
      result.pixels.insert(result.pixels.end(), first, first + columns * channels);
    }
    return result;
  }
};

Picture cropped(Picture picture, std::int64_t height, std::int64_t width, const ImageFit& fit) {
  // Enlarging all of a thin strip would take memory for pixels that are then cut off.
  constexpr std::int64_t kLongestRatio = 16;
  if (const std::int64_t most = kLongestRatio * std::min(picture.height, picture.width);
      std::max(picture.height, picture.width) > most)
    picture =
        picture.centre(std::min(picture.height, most), std::min(picture.width, most), fit.rounds_offset);
  const auto uncropped = [&](std::int64_t side) {
    return static_cast<std::int64_t>(static_cast<double>(side) / fit.crop);
  };
  const std::int64_t rows = std::max(uncropped(height), uncropped(width) * picture.height / picture.width);
  const std::int64_t columns = std::max(uncropped(width), uncropped(height) * picture.width / picture.height);
  detail::EncodedImage{"", "fit_image", kMaxImagePixels}.check_size(rows, columns);
  return picture.resized(rows, columns, fit.filter).centre(height, width, fit.rounds_offset);
}

}  // namespace

Array fit_image(const Array& image, std::int64_t height, std::int64_t width, const ImageFit& fit) {
  constexpr std::int64_t kMaxChannels = 4;
  if (image.dtype() != DType::u8 || image.ndim() != 3 || image.shape(2) < 1 ||
      image.shape(2) > kMaxChannels) {
    detail::fail("resize_image: the image is {}{}. Pass u8 [height, width, 1 to 4 channels].",
                 name_of(image.dtype()), to_string(image.shape()));
  }
  constexpr double kLeastCrop = 0.01;
  if (fit.crop != 0 && !(fit.crop >= kLeastCrop && fit.crop <= 1))
    detail::fail("fit_image: the crop is {}. Choose from {} to 1, or 0 for none.", fit.crop, kLeastCrop);
  const detail::EncodedImage limits{"", "resize_image", kMaxImagePixels};
  limits.check_size(image.shape(0), image.shape(1));
  limits.check_size(height, width);
  if (fit.crop == 0 && image.shape(0) == height && image.shape(1) == width) return image;
  Picture picture{image.to_vector<std::uint8_t>(), image.shape(0), image.shape(1), image.shape(2)};
  picture = fit.crop == 0 ? picture.resized(height, width, fit.filter)
                          : cropped(std::move(picture), height, width, fit);
  return {picture.pixels, {height, width, picture.channels}};
}

Array resize_image(const Array& image, std::int64_t height, std::int64_t width) {
  return fit_image(image, height, width, {});
}

}  // namespace shoal::data
