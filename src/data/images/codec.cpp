// Knowing an image's format by its content, and resizing with stb.

#include <new>

#include "base/fail.h"
#include "data/images/raster.h"
#include "io/limits.h"
#include "shoal/images.h"

namespace shoal {
namespace detail {
namespace {

using ReadRaster = Raster (*)(const EncodedImage&);

/// Null if it is no image.
ReadRaster reader_for(std::string_view start) {
  using namespace std::string_view_literals;
  const auto has_at = [&](std::size_t at, std::string_view mark) {
    return start.size() >= at && start.substr(at).starts_with(mark);
  };
  if (start.starts_with("\x89PNG")) return read_png;
  if (start.starts_with("\xFF\xD8\xFF")) return read_jpeg;
  if (start.starts_with("GIF87a") || start.starts_with("GIF89a")) return read_gif;
  if (start.starts_with("RIFF") && has_at(8, "WEBP")) return read_webp;
  // A text may begin with these letters too, but not go on with the size of a header.
  if (start.starts_with("BM") && has_at(15, "\0\0\0"sv)) return read_bmp;
  for (const std::string_view mark : {"II*\0"sv, "MM\0*"sv, "II+\0"sv, "MM\0+"sv}) {
    if (start.starts_with(mark)) return read_tiff;
  }
  return nullptr;
}

}  // namespace

bool is_image(std::string_view start) { return reader_for(start) != nullptr; }

Raster read_raster(const EncodedImage& file) {
  if (const ReadRaster read = reader_for(file.content)) return read(file);
  file.damaged(file.content.empty() ? "it is empty" : "it is not PNG, JPEG, WebP, BMP, TIFF or GIF");
}

}  // namespace detail

namespace data {

Array decode_image(std::string_view content, int channels, std::string_view name,
                   const ImageDecoding& decoding) {
  if (channels != 0 && channels != 1 && channels != 3)
    detail::fail("{}: {} channels are asked for. Use 1 for grey, 3 for colour or 0 for either.", name,
                 channels);
  const std::int64_t most =
      decoding.most_pixels > 0 ? std::min(decoding.most_pixels, kMaxImagePixels) : kMaxImagePixels;
  const detail::Raster raster = detail::read_raster({content, name, most});
  return detail::pixels_of(
      raster,
      channels != 0         ? channels
      : raster.has_colour() ? 3
                            : 1,
      decoding.white_level > 0 ? decoding.white_level : detail::white_level_for(raster.brightest()));
}

}  // namespace data
}  // namespace shoal
