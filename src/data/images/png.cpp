// The adapter to libpng. Its simplified interface would apply gamma, which Pillow and most viewers do not.

#include <algorithm>
#include <charconv>
#include <cstring>
#include <new>
#include <string>

#include <png.h>

#include "data/images/raster.h"
#include "shoal/error.h"

namespace shoal::detail {
namespace {

/// ImageMagick writes three lines of header, and then lines of hexadecimal digits.
std::string bytes_of_profile(std::string_view text) {
  for (int line = 0; line < 3 && !text.empty(); ++line)
    text.remove_prefix(std::min(text.find('\n'), text.size() - 1) + 1);
  std::string bytes;
  for (std::uint8_t byte = 0; text.size() >= 2; text.remove_prefix(text.front() == '\n' ? 1 : 2)) {
    if (std::from_chars(text.begin(), text.begin() + 2, byte, 16).ec == std::errc())
      bytes.push_back(static_cast<char>(byte));
  }
  return bytes;
}

struct PngReader {
  explicit PngReader(const EncodedImage& encoded) : file(encoded), unread(encoded.content) {
    const auto on_error = [](png_structp own, png_const_charp reason) {
      static_cast<PngReader*>(png_get_error_ptr(own))->file.damaged(reason);
    };
    png = png_create_read_struct(PNG_LIBPNG_VER_STRING, this, on_error,
                                 [](png_structp /*own*/, png_const_charp /*warning*/) {});
    if (png == nullptr) throw std::bad_alloc();
    info = png_create_info_struct(png);
    png_set_read_fn(png, this, [](png_structp own, png_bytep destination, std::size_t count) {
      std::string_view& rest = static_cast<PngReader*>(png_get_io_ptr(own))->unread;
      if (count > rest.size()) png_error(own, "it ends early");
      std::memcpy(destination, rest.data(), count);
      rest.remove_prefix(count);
    });
  }
  PngReader(const PngReader&) = delete;
  PngReader& operator=(const PngReader&) = delete;
  ~PngReader() { png_destroy_read_struct(&png, &info, nullptr); }

  void read_rows(std::span<std::uint8_t> destination) const {
    std::vector<png_bytep> rows;
    for (std::size_t at = 0; at < destination.size(); at += png_get_rowbytes(png, info))
      rows.push_back(&destination[at]);
    png_read_image(png, rows.data());
  }

  /// The metadata may follow the pixels.
  [[nodiscard]] int read_orientation() const {
    try {
      png_read_end(png, info);
    } catch (const DataLoss&) {  // NOLINT(bugprone-empty-catch): the pixels are whole, whatever follows them.
    }
    png_uint_32 length = 0;
    png_bytep exif = nullptr;
    png_get_eXIf_1(png, info, &length, &exif);
    png_textp texts = nullptr;
    const int count = png_get_text(png, info, &texts, nullptr);
    std::string block(exif, exif + length);
    std::string_view xmp;
    for (const png_text& text : std::span(texts, static_cast<std::size_t>(count))) {
      if (std::string_view(text.key) == "XML:com.adobe.xmp") xmp = text.text;
      if (std::string_view(text.key) == "Raw profile type exif" && block.empty())
        block = bytes_of_profile(text.text);
    }
    return orientation_in(block, xmp);
  }

  const EncodedImage& file;
  std::string_view unread;
  png_structp png = nullptr;
  png_infop info = nullptr;
};

}  // namespace

Raster read_png(const EncodedImage& file) {
  PngReader reader(file);
  png_read_info(reader.png, reader.info);
  png_set_expand(reader.png);
  png_set_interlace_handling(reader.png);
  png_read_update_info(reader.png, reader.info);
  const bool is_deep = png_get_bit_depth(reader.png, reader.info) == 16;
  Raster raster(file, png_get_image_height(reader.png, reader.info),
                png_get_image_width(reader.png, reader.info), png_get_channels(reader.png, reader.info),
                is_deep);
  std::vector<std::uint8_t> pairs(2 * raster.deep.size());
  reader.read_rows(is_deep ? pairs : raster.samples);
  for (std::size_t i = 0; i < raster.deep.size(); ++i) {
    const bool is_alpha = raster.has_alpha() && (i + 1) % raster.channels == 0;
    raster.deep[i] = static_cast<float>(pairs[2 * i] * 256 + pairs[2 * i + 1]) / (is_alpha ? 65535.0F : 1.0F);
  }
  raster.orientation = reader.read_orientation();
  return raster;
}

}  // namespace shoal::detail
