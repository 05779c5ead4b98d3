// BMP has no library of its own. stb reads its direct colours. It lacks run lengths, and reads past a short
// palette, so the files with a palette are read here.

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <tuple>

#include <stb_image.h>

#include "data/images/raster.h"

namespace shoal::detail {
namespace {

class BmpReader {
 public:
  explicit BmpReader(const EncodedImage& file) : file_(file) {}

  Raster read() {
    file_.check_size(height_, width_);
    const bool has_runs =
        (compression_ == kRunsOf8 && bits_ == 8) || (compression_ == kRunsOf4 && bits_ == 4);
    // stb would make up zeros for the rest. The last row may lack its padding.
    if (!has_runs) std::ignore = field(start_ + row_bytes() * (height_ - 1) + (width_ * bits_ - 1) / 8, 1);
    if (bits_ > 8) return read_direct();
    if (!has_runs && (compression_ != 0 || (bits_ != 1 && bits_ != 4 && bits_ != 8))) refuse();
    return paint(has_runs ? read_runs() : read_indices());
  }

 private:
  static constexpr std::int64_t kRunsOf8 = 1, kRunsOf4 = 2, kWithMasks = 3;

  [[noreturn]] void refuse() const { file_.damaged("its BMP header is damaged, or of a rare kind"); }

  /// A little-endian number.
  [[nodiscard]] std::int64_t field(std::int64_t offset, int bytes) const {
    if (offset < 0 || offset + bytes > std::ssize(file_.content)) file_.damaged("it ends early");
    std::uint32_t value = 0;
    while (bytes-- > 0) value = value << 8 | file_.bytes()[offset + bytes];
    return static_cast<std::int32_t>(value);
  }
  [[nodiscard]] std::int64_t row_bytes() const { return (width_ * bits_ + 31) / 32 * 4; }
  /// Of pixel `x` in a row of indices that begins at `offset`.
  [[nodiscard]] std::uint8_t index_at(std::int64_t offset, std::int64_t x) const {
    return static_cast<std::uint8_t>(field(offset + x * bits_ / 8, 1) >> (8 - bits_ - x * bits_ % 8) &
                                     ((1 << bits_) - 1));
  }

  [[nodiscard]] Raster read_direct() const {
    // Without masks that say so, a fourth byte is no alpha.
    Raster raster(file_, height_, width_, compression_ == kWithMasks ? 4 : 3);
    int columns = 0;
    int rows = 0;
    const std::unique_ptr<stbi_uc, void (*)(void*)> pixels(
        stbi_load_from_memory(file_.bytes(), static_cast<int>(file_.content.size()), &columns, &rows, nullptr,
                              raster.channels),
        stbi_image_free);
    if (!pixels || columns != width_ || rows != height_) refuse();
    std::copy_n(pixels.get(), raster.samples.size(), raster.samples.begin());
    return raster;
  }

  [[nodiscard]] std::vector<std::uint8_t> read_indices() const {
    std::vector<std::uint8_t> indices;
    for (std::int64_t y = 0; y < height_; ++y) {
      for (std::int64_t x = 0; x < width_; ++x) indices.push_back(index_at(start_ + y * row_bytes(), x));
    }
    return indices;
  }

  /// Each pair of bytes is a count and the indices to repeat. After a count of 0 comes a command: end the
  /// row, end the image, move, or else take that many indices as they are.
  [[nodiscard]] std::vector<std::uint8_t> read_runs() const {
    std::vector<std::uint8_t> indices(height_ * width_);
    for (std::int64_t at = start_, x = 0, y = 0; y < height_;) {
      const auto put = [&](std::uint8_t index) {
        if (x < width_) indices[y * width_ + x++] = index;
      };
      const std::int64_t count = field(at, 1);
      const std::int64_t command = field(at + 1, 1);
      at += 2;
      for (std::int64_t i = 0; i < count; ++i) put(index_at(at - 1, i % (8 / bits_)));
      if (count > 0) continue;
      if (command == 1) break;
      if (command == 0) {
        x = 0;
        ++y;
      } else if (command == 2) {
        x += field(at, 1);
        y += field(at + 1, 1);
        at += 2;
      } else {
        for (std::int64_t i = 0; i < command; ++i) put(index_at(at, i));
        at += (command * bits_ + 15) / 16 * 2;
      }
    }
    return indices;
  }

  [[nodiscard]] Raster paint(const std::vector<std::uint8_t>& indices) const {
    const std::int64_t entry_bytes = is_os2_ ? 3 : 4;
    const std::int64_t palette = 14 + field(14, 4);
    Raster raster(file_, height_, width_, 3);
    const bool is_top_down = !is_os2_ && field(22, 4) < 0;
    auto next = raster.samples.begin();
    for (std::int64_t y = 0; y < height_; ++y) {
      for (std::int64_t x = 0; x < width_; ++x) {
        const std::int64_t entry =
            palette + entry_bytes * indices[(is_top_down ? y : height_ - 1 - y) * width_ + x];
        const std::int64_t colour = entry + entry_bytes <= start_ ? field(entry, 3) : 0;
        for (const int shift : {16, 8, 0}) *next++ = static_cast<std::uint8_t>(colour >> shift);
      }
    }
    raster.drop_unused_colour();
    return raster;
  }

  const EncodedImage& file_;
  bool is_os2_ = field(14, 4) == 12;
  std::int64_t start_ = field(10, 4);
  std::int64_t width_ = field(18, is_os2_ ? 2 : 4);
  std::int64_t height_ = std::abs(is_os2_ ? field(20, 2) : field(22, 4));
  std::int64_t bits_ = field(is_os2_ ? 24 : 28, 2);
  std::int64_t compression_ = is_os2_ ? 0 : field(30, 4);
};

}  // namespace

Raster read_bmp(const EncodedImage& file) { return BmpReader(file).read(); }

}  // namespace shoal::detail
