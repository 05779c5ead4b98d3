// The adapter to libjpeg. TurboJPEG's interface would refuse the rarer samplings.

#include <array>
#include <cstdio>

#include <jpeglib.h>
// This needs the configuration that jpeglib.h reads.
#include <jerror.h>

#include "data/images/raster.h"

namespace shoal::detail {
namespace {

struct JpegReader {
  explicit JpegReader(const EncodedImage& encoded) : file(encoded) {
    state.err = jpeg_std_error(&errors);
    state.client_data = this;
    errors.error_exit = refuse;
    errors.emit_message = [](j_common_ptr own, int level) {
      // Cameras write many harmless oddities, but a file that ends early would come out partly grey.
      if (level < 0 && (own->err->msg_code == JWRN_JPEG_EOF || own->err->msg_code == JWRN_HIT_MARKER))
        refuse(own);
    };
    jpeg_create_decompress(&state);
    state.progress = &progress;
    progress.progress_monitor = [](j_common_ptr own) {
      // Each scan passes over the whole image, so a small file of very many would take hours.
      constexpr int kMostScans = 500;
      const auto* reader = static_cast<const JpegReader*>(own->client_data);
      if (reader->state.input_scan_number > kMostScans)
        reader->file.damaged("it has more than the limit of 500 scans");
    };
  }
  JpegReader(const JpegReader&) = delete;
  JpegReader& operator=(const JpegReader&) = delete;
  ~JpegReader() { jpeg_destroy_decompress(&state); }

  [[noreturn]] static void refuse(j_common_ptr own) {
    std::array<char, JMSG_LENGTH_MAX> reason{};
    own->err->format_message(own, reason.data());
    static_cast<const JpegReader*>(own->client_data)->file.damaged(reason.data());
  }

  /// The first APP1 segment that starts so.
  [[nodiscard]] std::string_view segment(std::string_view start) const {
    for (const jpeg_marker_struct* marker = state.marker_list; marker != nullptr; marker = marker->next) {
      const std::string_view content(reinterpret_cast<const char*>(marker->data), marker->data_length);
      if (content.starts_with(start)) return content;
    }
    return {};
  }

  const EncodedImage& file;
  jpeg_decompress_struct state{};
  jpeg_error_mgr errors{};
  jpeg_progress_mgr progress{};
};

}  // namespace

Raster read_jpeg(const EncodedImage& file) {
  JpegReader reader(file);
  jpeg_decompress_struct& state = reader.state;
  jpeg_mem_src(&state, file.bytes(), file.content.size());
  jpeg_save_markers(&state, JPEG_APP0 + 1, 0xFFFF);
  jpeg_read_header(&state, TRUE);
  const bool has_inks = state.out_color_space == JCS_CMYK;
  if (!has_inks && state.out_color_space != JCS_RGB && state.out_color_space != JCS_GRAYSCALE)
    file.damaged("it is neither grey, RGB nor CMYK");
  Raster raster(file, state.image_height, state.image_width, state.out_color_space == JCS_GRAYSCALE ? 1 : 3);
  raster.orientation = orientation_in(reader.segment("Exif"), reader.segment("http://ns.adobe.com/xap/1.0/"));
  jpeg_start_decompress(&state);
  std::vector<std::uint8_t> inks(has_inks ? 4 * static_cast<std::size_t>(raster.width) : 0);
  while (state.output_scanline < state.output_height) {
    std::uint8_t* row = &raster.samples[state.output_scanline * raster.width * raster.channels];
    JSAMPROW destination = has_inks ? inks.data() : row;
    jpeg_read_scanlines(&state, &destination, 1);
    // As Adobe's programs write them, the samples are what the inks leave of the light.
    for (std::size_t at = 0; at < inks.size(); at += 4) {
      for (std::size_t ink = 0; ink < 3; ++ink)
        *row++ = static_cast<std::uint8_t>((inks[at + ink] * inks[at + 3] + 127) / 255);
    }
  }
  return raster;
}

}  // namespace shoal::detail
