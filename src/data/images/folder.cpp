// Decoding the images of a folder into sources.

#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <set>

#include "base/fail.h"
#include "base/text.h"
#include "data/images/listing.h"
#include "data/images/raster.h"
#include "data/row_store.h"
#include "io/csv.h"
#include "io/limits.h"
#include "shoal/detail/slow_progress.h"
#include "shoal/detail/wording.h"
#include "shoal/images.h"
#include "shoal/records.h"

namespace shoal::data {
namespace {

namespace fs = std::filesystem;
using detail::fail;
using detail::LabelledFile;
using detail::Raster;

constexpr std::size_t kSampledImages = 32;
constexpr std::int64_t kLongestDefaultSide = 128;
constexpr Holdout kNone{.share = 0};

Raster load_raster(const fs::path& file) {
  const Element content = read_records(file.string(), WholeFiles()).iterator().next().value();
  return detail::read_raster({content.bytes().item(), file.native(), kMaxImagePixels});
}

/// What some images need in order to lose nothing.
struct Needs {
  bool colour = false;
  /// Nothing if all have 8 bits.
  std::optional<double> brightest{};

  void add(const Raster& raster) {
    colour = colour || raster.has_colour();
    if (!raster.deep.empty()) brightest = std::max(brightest.value_or(0), raster.brightest());
  }
};

/// How the files become rows of one size.
struct Conversion {
  Shape shape;
  double white_level = 0;

  /// Fills in what `options` leave open.
  static Conversion choose(const ImageFolderOptions& options, Shape size, const Needs& needs) {
    if (size.size() == 2) size.push_back(needs.colour ? 3 : 1);
    const double own = needs.brightest ? detail::white_level_for(*needs.brightest) : kWhiteOf16Bits;
    return {std::move(size), options.reading.white_level > 0 ? options.reading.white_level : own};
  }
  friend bool operator==(const Conversion&, const Conversion&) = default;
};

/// Gives the size to bring the images to, and adds a sample of them to `needs`.
Shape sample_images(const Shape& given, const std::vector<LabelledFile>& files, Needs& needs) {
  if (given.size() == 1 || given.size() > 3)
    fail("the image shape is {}. Give [height, width].", to_string(given));
  std::map<Shape, int> sizes{{{1, 1}, 0}};
  const std::size_t count = std::min(files.size(), kSampledImages);
  for (std::size_t i = 0; i < count; ++i) {
    try {
      const Raster raster = load_raster(files[i * files.size() / count].path);
      ++sizes[raster.upright_size()];
      needs.add(raster);
    } catch (const InvalidArgument&) {
      continue;  // Decoding all files reports it.
    }
  }
  if (!given.empty()) return given;
  Shape size = std::ranges::max_element(sizes, {}, [](const auto& entry) { return entry.second; })->first;
  const std::int64_t longest = std::max({size[0], size[1], kLongestDefaultSide});
  for (std::int64_t& side : size) side = std::max<std::int64_t>(1, side * kLongestDefaultSide / longest);
  return size;
}

/// Decoded images, and their labels if they have any.
struct Decoded {
  explicit Decoded(const Shape& shape) : pixels(static_cast<std::size_t>(element_count(shape))) {}

  detail::RowStore pixels;
  detail::RowStore labels{sizeof(std::int32_t)};
};

Images images_of(const std::shared_ptr<const Decoded>& decoded, const Shape& shape, std::int64_t classes) {
  const auto read = [decoded, shape](Indices indices) {
    const auto gather = [&](const detail::RowStore& store, DType dtype, Shape row) {
      row.insert(row.begin(), std::ssize(indices));
      return Array::build(dtype, std::move(row),
                          [&](std::span<std::byte> bytes) { store.read(indices, bytes); });
    };
    return Examples{gather(decoded->pixels, DType::u8, shape),
                    decoded->labels.rows() > 0 ? gather(decoded->labels, DType::i32, {}) : Array()};
  };
  return {{decoded->pixels.rows(), read, decoded->pixels.fingerprint() + decoded->labels.fingerprint(),
           decoded->pixels.block()},
          shape,
          classes};
}

struct DecodedFiles {
  /// The examples that train, and those that validate.
  std::array<Images, 2> parts{};
  Needs needs{};
  /// The errors of the files that were skipped, by their places in the list.
  std::map<std::int64_t, std::string> skipped{};
};

/// Without `classes`, the files have no labels.
DecodedFiles decode_all(const std::vector<LabelledFile>& files, const std::vector<std::string>& classes,
                        const Conversion& conversion, const Holdout& holdout, const ImageReading& reading) {
  const Shape& shape = conversion.shape;
  if (shape.size() != 3 || (shape[2] != 1 && shape[2] != 3))
    fail("the model's inputs are {}, which is no grey or RGB image. Pass arrays of that shape.",
         to_string(shape));
  detail::EncodedImage{"", "the size to bring images to", kMaxImagePixels}.check_size(shape[0], shape[1]);
  DecodedFiles decoded;
  std::mutex mutex;
  const auto load = [&](const Array& index) {
    const Raster raster = load_raster(files[index.item<std::int64_t>()].path);
    Array pixels = fit_image(detail::pixels_of(raster, static_cast<int>(shape[2]), conversion.white_level),
                             shape[0], shape[1], reading.fit);
    const std::lock_guard lock(mutex);
    decoded.needs.add(raster);
    return pixels;
  };
  std::map<std::string, std::int32_t> numbers;
  for (const std::string& name : classes) numbers.emplace(name, static_cast<std::int32_t>(numbers.size()));
  const std::array parts{std::make_shared<Decoded>(shape), std::make_shared<Decoded>(shape)};
  std::vector<std::byte> row(static_cast<std::size_t>(element_count(shape)));
  detail::SlowProgress progress(reading.progress);
  Iterator images = Dataset::range(std::ssize(files)).map(load, usable_cores()).iterator();
  for (std::int64_t index = 0; index < std::ssize(files); ++index) {
    progress.report([&] { return fmt::format("Decoding images: {} of {}.", index, files.size()); });
    try {
      images.next().value().array().read(DType::u8, row);
    } catch (const InvalidArgument& error) {
      if (!reading.skip_bad)
        fail<DataLoss>("{} To go on without such files, pass --skip-bad-images.", error.what());
      decoded.skipped[index] = error.what();
      continue;
    }
    Decoded& part = *parts[holdout.validates(index - std::ssize(decoded.skipped)) ? 1 : 0];
    part.pixels.append(row);
    if (!classes.empty()) part.labels.append(std::as_bytes(std::span(&numbers.at(files[index].label), 1)));
  }
  decoded.parts = {images_of(parts[0], shape, std::ssize(classes)),
                   images_of(parts[1], shape, std::ssize(classes))};
  return decoded;
}

void note_skipped(const DecodedFiles& decoded, std::vector<std::string>& notes) {
  if (decoded.skipped.empty()) return;
  notes.push_back(fmt::format("Skipped {}. The first is {}",
                              detail::count_of(std::ssize(decoded.skipped), "bad image"),
                              decoded.skipped.begin()->second));
}

void check_each_class_is_left(const std::vector<LabelledFile>& files, const DecodedFiles& decoded) {
  std::set<std::string> left;
  for (std::int64_t index = 0; index < std::ssize(files); ++index) {
    if (!decoded.skipped.contains(index)) left.insert(files[index].label);
  }
  for (const auto& [index, error] : decoded.skipped) {
    if (!left.contains(files[index].label))
      fail("no image of the class {} can be read. The first is {}", detail::quote(files[index].label), error);
  }
}

std::vector<std::string> classes_of(const Paths& paths, const detail::ImageListing& listing,
                                    std::vector<std::string> classes) {
  if (classes.empty()) {
    std::set<std::string> labels;
    for (const LabelledFile& file : listing.training) labels.insert(file.label);
    classes.assign(labels.begin(), labels.end());
    if (classes.size() == 1) {
      fail(
          "{} has only the class {}, so there is nothing to learn. Give each class a subfolder of its "
          "images.",
          paths.name(), detail::quote(classes.front()));
    }
  }
  const std::set<std::string> known(classes.begin(), classes.end());
  for (const auto* files : {&listing.training, &listing.validation}) {
    for (const LabelledFile& file : *files) {
      if (known.contains(file.label)) continue;
      fail("{}: {} is not one of the classes: {}. Rename or remove that folder.", file.path.string(),
           detail::quote(file.label), detail::join(classes, detail::quote));
    }
  }
  return classes;
}

}  // namespace

SplitImages read_image_folder(const Paths& folders, const ImageFolderOptions& options) {
  detail::ImageListing listing = detail::list_by_class(folders, options.classes);
  const std::vector<std::string> classes = classes_of(folders, listing, options.classes);
  const bool holds_out = listing.validation.empty();
  Needs sampled;
  const Shape size = sample_images(options.shape, listing.training, sampled);
  Conversion conversion = Conversion::choose(options, size, sampled);
  const auto decode_training = [&] {
    return decode_all(listing.training, classes, conversion, holds_out ? options.holdout : kNone,
                      options.reading);
  };
  DecodedFiles decoded = decode_training();
  // The sample may have missed the colour, or the brightest image.
  if (const Conversion needed = Conversion::choose(options, size, decoded.needs); needed != conversion) {
    conversion = needed;
    decoded = decode_training();
  }
  note_skipped(decoded, listing.notes);
  if (options.classes.empty()) check_each_class_is_left(listing.training, decoded);
  if (!holds_out) {
    const DecodedFiles validation =
        decode_all(listing.validation, classes, conversion, kNone, options.reading);
    note_skipped(validation, listing.notes);
    decoded.parts[1] = validation.parts[0];
  }
  return {decoded.parts[0], decoded.parts[1],       classes,
          holds_out,        conversion.white_level, std::move(listing.notes)};
}

Images read_image_files(const std::vector<fs::path>& files, const Shape& shape, const ImageReading& reading,
                        std::map<std::int64_t, std::string>* skipped) {
  std::vector<LabelledFile> unlabelled;
  for (const fs::path& file : files) unlabelled.push_back({file, ""});
  DecodedFiles decoded =
      decode_all(unlabelled, {}, {shape, reading.white_level > 0 ? reading.white_level : kWhiteOf16Bits},
                 kNone, reading);
  if (skipped != nullptr) *skipped = std::move(decoded.skipped);
  return decoded.parts[0];
}

}  // namespace shoal::data
