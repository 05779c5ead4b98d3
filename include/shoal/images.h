#pragma once

// PNG and JPEG images, folders of them by class, and CIFAR-10. See shoal/data.h for IDX.

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "shoal/data.h"

namespace shoal::data {

/// The content of a PNG or JPEG file as u8 [height, width, channels]. `channels` is 1 for grey, 3 for colour,
/// or 0 for whichever the file has. Transparent parts are black. Errors begin with `name`.
Array decode_image(std::string_view content, int channels = 0, std::string_view name = "decode_image");
/// Stretches a u8 image, with a filter that does not alias.
Array resize_image(const Array& image, std::int64_t height, std::int64_t width);

struct SplitImages {
  /// Either may have no examples.
  Images training, validation;
  /// The name of each class, where the data has names.
  std::vector<std::string> classes{};
  /// Whether a Holdout chose the validation examples, rather than the data.
  bool held_out = false;
};

struct ImageFolderOptions {
  /// [height, width] or [height, width, channels], to which all are brought. What is left out comes from a
  /// sample of the images: their commonest size, scaled down to at most 128 a side, and colour if any has it.
  Shape shape{};
  /// In the order of their labels. With none, they are the subfolders, sorted.
  std::vector<std::string> classes{};
  Holdout holdout{};
};

/// Reads FOLDER/CLASS/**/*.{png,jpg,jpeg}. If FOLDER has train/ and val/, valid/, validation/ or test/, those
/// are the two parts. Each image is decoded once, into a scratch file if they are many.
SplitImages read_image_folder(const std::filesystem::path& folder, const ImageFolderOptions& options = {});

/// The PNG and JPEG files in a folder and below it, or those that a shell pattern matches, sorted.
std::vector<std::filesystem::path> list_images(const std::string& folder_or_pattern);
/// Unlabelled images, brought to `shape`, which is [height, width, channels].
Images read_image_files(const std::vector<std::filesystem::path>& files, const Shape& shape);

/// The binary version: data_batch_*.bin train, and test_batch.bin validates.
SplitImages read_cifar10_folder(const std::filesystem::path& folder);
/// The files of that kind that a shell pattern matches.
Images read_cifar10_files(const std::string& pattern);

}  // namespace shoal::data
