// The adapter to libwebp. Its decoder of animations reads still images too, and gives the first frame.

#include <algorithm>
#include <memory>
#include <string>

#include <webp/demux.h>

#include "data/images/raster.h"

namespace shoal::detail {
namespace {

std::string webp_chunk(const WebPDemuxer* demuxer, const char* name) {
  WebPChunkIterator found;
  if (WebPDemuxGetChunk(demuxer, name, 1, &found) == 0) return "";
  std::string content(reinterpret_cast<const char*>(found.chunk.bytes), found.chunk.size);
  WebPDemuxReleaseChunkIterator(&found);
  return content;
}

}  // namespace

Raster read_webp(const EncodedImage& file) {
  const WebPData data{file.bytes(), file.content.size()};
  const std::unique_ptr<WebPDemuxer, void (*)(WebPDemuxer*)> demuxer(WebPDemux(&data), WebPDemuxDelete);
  if (!demuxer) file.damaged("its WebP chunks are damaged, or end early");
  Raster raster(file, WebPDemuxGetI(demuxer.get(), WEBP_FF_CANVAS_HEIGHT),
                WebPDemuxGetI(demuxer.get(), WEBP_FF_CANVAS_WIDTH), 4);
  const std::unique_ptr<WebPAnimDecoder, void (*)(WebPAnimDecoder*)> decoder(
      WebPAnimDecoderNew(&data, nullptr), WebPAnimDecoderDelete);
  std::uint8_t* frame = nullptr;
  int time = 0;
  if (!decoder || WebPAnimDecoderGetNext(decoder.get(), &frame, &time) == 0)
    file.damaged("its WebP data is damaged");
  std::copy_n(frame, raster.samples.size(), raster.samples.begin());
  raster.orientation = orientation_in(webp_chunk(demuxer.get(), "EXIF"), webp_chunk(demuxer.get(), "XMP "));
  return raster;
}

}  // namespace shoal::detail
