// The adapter to giflib. An animation gives its first frame.

#include <algorithm>
#include <array>
#include <memory>

#include <gif_lib.h>

#include "data/images/raster.h"

namespace shoal::detail {
namespace {

class GifReader {
 public:
  explicit GifReader(const EncodedImage& file) : file_(file), unread_(file.content) {
    const auto supply = [](GifFileType* own, GifByteType* destination, int count) {
      std::string_view& rest = *static_cast<std::string_view*>(own->UserData);
      const std::size_t copied =
          rest.copy(reinterpret_cast<char*>(destination), static_cast<std::size_t>(count));
      rest.remove_prefix(copied);
      return static_cast<int>(copied);
    };
    int error = 0;
    gif_.reset(DGifOpen(&unread_, supply, &error));
    if (!gif_) refuse(error);
  }

  Raster read() {
    const int transparent = skip_to_frame();
    check(DGifGetImageDesc(gif_.get()));
    const GifImageDesc& frame = gif_->Image;
    const ColorMapObject* palette = frame.ColorMap != nullptr ? frame.ColorMap : gif_->SColorMap;
    Raster raster(file_, std::max(gif_->SHeight, frame.Top + frame.Height),
                  std::max(gif_->SWidth, frame.Left + frame.Width), transparent >= 0 ? 4 : 3);
    file_.check_size(frame.Height, frame.Width);
    std::vector<GifByteType> indices(raster.height * raster.width,
                                     static_cast<GifByteType>(std::max(transparent, 0)));
    // The first row and the step of each pass.
    constexpr std::array<std::pair<int, int>, 5> kPasses{{{0, 1}, {0, 8}, {4, 8}, {2, 4}, {1, 2}}};
    for (const auto& [first, step] :
         frame.Interlace ? std::span(kPasses).subspan(1, 4) : std::span(kPasses).subspan(0, 1)) {
      for (int row = first; row < frame.Height; row += step)
        check(DGifGetLine(gif_.get(), &indices[(frame.Top + row) * raster.width + frame.Left], frame.Width));
    }
    auto next = raster.samples.begin();
    for (const GifByteType index : indices) {
      const GifColorType colour = palette == nullptr            ? GifColorType{index, index, index}
                                  : index < palette->ColorCount ? palette->Colors[index]
                                                                : GifColorType();
      for (const GifByteType sample : {colour.Red, colour.Green, colour.Blue}) *next++ = sample;
      if (raster.has_alpha()) *next++ = index == transparent ? 0 : 255;
    }
    raster.drop_unused_colour();
    return raster;
  }

 private:
  /// Gives the frame's transparent index, or a negative number.
  int skip_to_frame() {
    GraphicsControlBlock control{};
    control.TransparentColor = NO_TRANSPARENT_COLOR;
    for (GifRecordType record{};;) {
      check(DGifGetRecordType(gif_.get(), &record));
      if (record == IMAGE_DESC_RECORD_TYPE) return control.TransparentColor;
      if (record != EXTENSION_RECORD_TYPE) file_.damaged("it has no frame");
      int code = 0;
      GifByteType* block = nullptr;
      check(DGifGetExtension(gif_.get(), &code, &block));
      if (code == GRAPHICS_EXT_FUNC_CODE && block != nullptr)
        DGifExtensionToGCB(block[0], block + 1, &control);
      while (block != nullptr) check(DGifGetExtensionNext(gif_.get(), &block));
    }
  }

  void check(int status) const {
    if (status == GIF_ERROR) refuse(gif_->Error);
  }
  [[noreturn]] void refuse(int error) const {
    file_.damaged(GifErrorString(error) != nullptr ? GifErrorString(error) : "its GIF data is damaged");
  }

  const EncodedImage& file_;
  std::string_view unread_;
  std::unique_ptr<GifFileType, void (*)(GifFileType*)> gif_{
      nullptr, [](GifFileType* own) { DGifCloseFile(own, nullptr); }};
};

}  // namespace

Raster read_gif(const EncodedImage& file) { return GifReader(file).read(); }

}  // namespace shoal::detail
