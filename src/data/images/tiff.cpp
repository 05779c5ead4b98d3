// The adapter to libtiff. A file of several pages gives its first.

#include <algorithm>
#include <array>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <limits>
#include <memory>
#include <string>

#include <tiffio.h>

#include "data/images/raster.h"

namespace shoal::detail {
namespace {

class TiffReader {
 public:
  explicit TiffReader(const EncodedImage& file) : file_(file) {
    const std::unique_ptr<TIFFOpenOptions, void (*)(TIFFOpenOptions*)> options(TIFFOpenOptionsAlloc(),
                                                                               TIFFOpenOptionsFree);
    // Four samples of 32 bits for each pixel.
    TIFFOpenOptionsSetMaxSingleMemAlloc(options.get(), 16 * file.most_pixels);
    TIFFOpenOptionsSetErrorHandlerExtR(options.get(), note_error, this);
    TIFFOpenOptionsSetWarningHandlerExtR(options.get(), note_error, nullptr);
    const auto supply = [](thandle_t own, void* destination, tmsize_t count) {
      auto& reader = *static_cast<TiffReader*>(own);
      const std::size_t copied =
          reader.file_.content.copy(static_cast<char*>(destination), count,
                                    std::min<std::size_t>(reader.offset_, reader.file_.content.size()));
      reader.offset_ += copied;
      return static_cast<tmsize_t>(copied);
    };
    const auto seek = [](thandle_t own, toff_t offset, int whence) {
      auto& reader = *static_cast<TiffReader*>(own);
      return reader.offset_ = offset + (whence == SEEK_CUR   ? reader.offset_
                                        : whence == SEEK_END ? reader.file_.content.size()
                                                             : 0);
    };
    const auto size = [](thandle_t own) -> toff_t {
      return static_cast<TiffReader*>(own)->file_.content.size();
    };
    tiff_.reset(TIFFClientOpenExt(
        "image", "rm", this, supply, supply, seek, [](thandle_t /*own*/) { return 0; }, size, nullptr,
        nullptr, options.get()));
    check(tiff_ != nullptr);
  }

  Raster read() {
    const auto photometric = field<std::uint16_t>(TIFFTAG_PHOTOMETRIC);
    const bool is_plain =
        (photometric == PHOTOMETRIC_MINISBLACK || photometric == PHOTOMETRIC_RGB) && bits() >= 8;
    Raster raster = is_plain ? read_samples(photometric == PHOTOMETRIC_RGB ? 3 : 1) : read_as_rgb();
    raster.orientation = field<std::uint16_t>(TIFFTAG_ORIENTATION);
    return raster;
  }

 private:
  /// Strips are tiles as wide as the image.
  struct Block {
    std::int64_t top, left, height, width;
    int plane;
  };

  static int note_error(TIFF* /*tiff*/, void* own, const char* /*module*/, const char* format,
                        std::va_list values) {
    std::array<char, 200> text{};
    std::vsnprintf(text.data(), text.size(), format, values);
    if (own != nullptr) static_cast<TiffReader*>(own)->error_ = text.data();
    return 1;
  }

  void check(bool is_sound) const {
    if (!is_sound) file_.damaged(error_);
  }

  template <class Value>
  [[nodiscard]] Value field(std::uint32_t tag) const {
    Value value{};
    TIFFGetFieldDefaulted(tiff_.get(), tag, &value);
    return value;
  }
  [[nodiscard]] int bits() const { return field<std::uint16_t>(TIFFTAG_BITSPERSAMPLE); }
  [[nodiscard]] Raster blank_raster(int channels, bool is_deep) const {
    return {file_, field<std::uint32_t>(TIFFTAG_IMAGELENGTH), field<std::uint32_t>(TIFFTAG_IMAGEWIDTH),
            channels, is_deep};
  }

  /// For palettes, bits, inks and YCbCr, which the library converts.
  Raster read_as_rgb() {
    Raster raster = blank_raster(3, /*is_deep=*/false);
    std::array<char, 1024> reason{};
    TIFFRGBAImage image{};
    if (TIFFRGBAImageBegin(&image, tiff_.get(), /*stop_on_error=*/1, reason.data()) == 0)
      file_.damaged(reason.data());
    const std::unique_ptr<TIFFRGBAImage, void (*)(TIFFRGBAImage*)> owner(&image, TIFFRGBAImageEnd);
    // The library can only mirror, so it gives the rows as they are stored.
    image.orientation = image.req_orientation = ORIENTATION_TOPLEFT;
    std::vector<std::uint32_t> pixels(raster.height * raster.width);
    check(TIFFRGBAImageGet(&image, pixels.data(), image.width, image.height) != 0);
    auto next = raster.samples.begin();
    for (const std::uint32_t pixel : pixels) {
      for (const std::uint32_t sample : {TIFFGetR(pixel), TIFFGetG(pixel), TIFFGetB(pixel)})
        *next++ = static_cast<std::uint8_t>(sample);
    }
    raster.drop_unused_colour();
    return raster;
  }

  /// For grey and RGB, which that conversion would cut to 8 bits and premultiply.
  Raster read_samples(int colours) {
    std::uint16_t extras = 0;
    const std::uint16_t* kinds = nullptr;
    TIFFGetFieldDefaulted(tiff_.get(), TIFFTAG_EXTRASAMPLES, &extras, &kinds);
    const int alpha = extras > 0 ? kinds[0] : EXTRASAMPLE_UNSPECIFIED;
    const int stored = field<std::uint16_t>(TIFFTAG_SAMPLESPERPIXEL);
    const bool has_alpha = alpha != EXTRASAMPLE_UNSPECIFIED && stored > colours;
    // More would be bands of data, which no choice of three could stand for.
    if (stored < colours || stored > colours + 1) file_.damaged("its channels are neither grey nor RGB");
    Raster raster = blank_raster(colours + (has_alpha ? 1 : 0), bits() > 8);
    const int format = field<std::uint16_t>(TIFFTAG_SAMPLEFORMAT);
    const auto read_as = [&](auto sample) { read_blocks<decltype(sample)>(raster, stored); };
    switch (format == SAMPLEFORMAT_IEEEFP ? 1000 + bits() : format == SAMPLEFORMAT_INT ? -bits() : bits()) {
      case 8:
        read_as(std::uint8_t{});
        break;
      case 16:
        read_as(std::uint16_t{});
        break;
      case -16:
        read_as(std::int16_t{});
        break;
      case 32:
        read_as(std::uint32_t{});
        break;
      case -32:
        read_as(std::int32_t{});
        break;
      case 1032:
        read_as(float{});
        break;
      case 1064:
        read_as(double{});
        break;
      default:
        file_.damaged("its samples are of a rare size or kind");
    }
    if (has_alpha && alpha == EXTRASAMPLE_ASSOCALPHA) {
      divide_by_alpha(raster.samples, raster.channels, 255);
      divide_by_alpha(raster.deep, raster.channels, 1);
    }
    return raster;
  }

  template <class Sample>
  void read_blocks(Raster& raster, int stored) {
    TIFF* tiff = tiff_.get();
    const bool is_tiled = TIFFIsTiled(tiff) != 0;
    const bool has_planes = field<std::uint16_t>(TIFFTAG_PLANARCONFIG) == PLANARCONFIG_SEPARATE;
    const int per_pixel = has_planes ? 1 : stored;
    Block block{0, 0,
                is_tiled ? field<std::uint32_t>(TIFFTAG_TILELENGTH)
                         : std::min<std::int64_t>(field<std::uint32_t>(TIFFTAG_ROWSPERSTRIP), raster.height),
                is_tiled ? field<std::uint32_t>(TIFFTAG_TILEWIDTH) : raster.width, 0};
    file_.check_size(block.height, block.width);
    std::vector<Sample> samples(block.height * block.width * per_pixel);
    const auto bytes = static_cast<tmsize_t>(samples.size() * sizeof(Sample));
    for (; block.plane < (has_planes ? raster.channels : 1); ++block.plane) {
      for (block.top = 0; block.top < raster.height; block.top += block.height) {
        for (block.left = 0; block.left < raster.width; block.left += block.width) {
          check((is_tiled
                     ? TIFFReadEncodedTile(tiff, TIFFComputeTile(tiff, block.left, block.top, 0, block.plane),
                                           samples.data(), bytes)
                     : TIFFReadEncodedStrip(tiff, TIFFComputeStrip(tiff, block.top, block.plane),
                                            samples.data(), bytes)) >= 0);
          place(samples, per_pixel, block, raster);
        }
      }
    }
  }

  template <class Sample>
  static void place(const std::vector<Sample>& samples, int per_pixel, const Block& block, Raster& raster) {
    constexpr double kOpaque =
        std::is_integral_v<Sample> ? static_cast<double>(std::numeric_limits<Sample>::max()) : 1;
    for (std::int64_t y = 0; y < std::min(block.height, raster.height - block.top); ++y) {
      for (std::int64_t x = 0; x < std::min(block.width, raster.width - block.left); ++x) {
        for (int channel = block.plane; channel < std::min(block.plane + per_pixel, raster.channels);
             ++channel) {
          const Sample sample = samples[(y * block.width + x) * per_pixel + channel - block.plane];
          const std::int64_t at =
              ((block.top + y) * raster.width + block.left + x) * raster.channels + channel;
          if constexpr (sizeof(Sample) == 1) {
            raster.samples[at] = sample;
          } else {
            raster.deep[at] = static_cast<float>(
                raster.has_alpha() && channel + 1 == raster.channels ? sample / kOpaque : sample);
          }
        }
      }
    }
  }

  template <class Sample>
  static void divide_by_alpha(std::vector<Sample>& samples, int channels, double opaque) {
    for (std::size_t at = 0; at < samples.size(); ++at) {
      const double alpha = samples[at - at % channels + channels - 1];
      if ((at + 1) % channels != 0 && alpha > 0)
        samples[at] = static_cast<Sample>(
            std::min<double>(samples[at] * opaque / alpha, std::numeric_limits<Sample>::max()));
    }
  }

  const EncodedImage& file_;
  toff_t offset_ = 0;
  std::string error_ = "its TIFF data is damaged";
  std::unique_ptr<TIFF, void (*)(TIFF*)> tiff_{nullptr, TIFFClose};
};

}  // namespace

Raster read_tiff(const EncodedImage& file) { return TiffReader(file).read(); }

}  // namespace shoal::detail
