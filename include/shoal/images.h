#pragma once

// Image files, folders of them by class, augmentation, and CIFAR-10. See shoal/data.h for IDX.

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "shoal/data.h"

namespace shoal::data {

inline constexpr double kWhiteOf16Bits = 65535;

struct ImageDecoding {
  /// The sample that becomes 255 in an image of more than 8 bits. Default: 0, for the white of the fewest
  /// bits that hold this image's samples, so that 12 bits stored in 16 stay visible.
  double white_level = 0;
  /// Lowers the limit on an image's size, for content from strangers. Default: 0, for the readers' own.
  std::int64_t most_pixels = 0;
};

/// The content of a PNG, JPEG, WebP, BMP, TIFF or GIF file as u8 [height, width, channels], turned upright as
/// its EXIF data says. `channels` is 1 for grey, 3 for colour, or 0 for whichever the file has. Transparent
/// parts are black, or white around a dark drawing. Errors begin with `name`.
Array decode_image(std::string_view content, int channels = 0, std::string_view name = "decode_image",
                   const ImageDecoding& decoding = {});
/// Stretches a u8 image, with a filter that does not alias.
Array resize_image(const Array& image, std::int64_t height, std::int64_t width);

enum class ImageFilter : std::uint8_t { usual, bilinear, bicubic };

/// How an image is brought to a model's size. Trained weights expect the way of their training.
struct ImageFit {
  /// The image keeps its proportions, and this share of its shorter side is cut from its centre. Default: 0,
  /// which stretches all of it.
  double crop = 0;
  /// Default: that of `resize_image`. The others are Pillow's, within rounding.
  ImageFilter filter = ImageFilter::usual;
  /// Where the margins cannot be equal: whether the first is the even one, as in torchvision, or the smaller.
  bool rounds_offset = false;

  friend bool operator==(const ImageFit&, const ImageFit&) = default;
};
Array fit_image(const Array& image, std::int64_t height, std::int64_t width, const ImageFit& fit);

struct SplitImages {
  /// Either may have no examples.
  Images training, validation;
  /// The name of each class, where the data has names.
  std::vector<std::string> classes{};
  /// Whether a Holdout chose the validation examples, rather than the data.
  bool held_out = false;
  /// What images of more than 8 bits were read with. Keep it with the weights.
  double white_level = kWhiteOf16Bits;
  /// What was used and what was passed over, a sentence each.
  std::vector<std::string> notes{};
};

struct ImageReading {
  /// See ImageDecoding. Default: 0. A folder then takes what its brightest image needs, and files 65535.
  double white_level = 0;
  /// Counts and passes over files that cannot be decoded. Default: false, which throws for the first.
  bool skip_bad = false;
  ProgressLog progress{};
  ImageFit fit{};
};

struct ImageFolderOptions {
  /// [height, width] or [height, width, channels], to which all are brought. What is left out comes from the
  /// images: the commonest size in a sample, scaled down to at most 128 a side, and colour if any has it.
  Shape shape{};
  /// In the order of their labels. With none, they are the subfolders, sorted.
  std::vector<std::string> classes{};
  Holdout holdout{};
  ImageReading reading{};
};

/// Reads FOLDER/CLASS/**/IMAGE. If FOLDER has parts such as train/ and val/, or Training/ and Testing/, those
/// are the two, also inside a wrapping folder. An image that is named itself has the class of its folder.
/// Each is decoded into a scratch file if they are many.
SplitImages read_image_folder(const Paths& folders, const ImageFolderOptions& options = {});

/// Whether its content or its name is that of an image.
bool is_image_file(const std::filesystem::path& file);
/// The images in folders and below them, and those that shell patterns match, sorted. `passed_over` gets the
/// count of other files.
std::vector<std::filesystem::path> list_images(const Paths& paths, std::int64_t* passed_over = nullptr);
/// Unlabelled images, brought to `shape`, which is [height, width, channels]. `skipped` gets the error of
/// each file that is left out, by its place in `files`.
Images read_image_files(const std::vector<std::filesystem::path>& files, const Shape& shape,
                        const ImageReading& reading = {},
                        std::map<std::int64_t, std::string>* skipped = nullptr);

struct Augmentation {
  /// Shifts the image by up to an eighth of each side, and repeats its edge.
  bool crop = false;
  /// Swaps left and right, half of the time.
  bool flip = false;
  /// Scales brightness, contrast and saturation, each by up to a quarter.
  bool colour = false;
};
/// The same u8 images, which each training step changes at random. Evaluation sees them as they are.
Source<Examples> augment(Source<Examples> source, const Augmentation& kinds);

/// The binary version: data_batch_*.bin train, and test_batch.bin validates.
SplitImages read_cifar10_folder(const std::filesystem::path& folder);
/// The files of that kind that a shell pattern matches.
Images read_cifar10_files(const std::string& pattern);

}  // namespace shoal::data
