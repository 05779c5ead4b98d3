#include "data/images/listing.h"

#include <algorithm>
#include <cctype>
#include <map>
#include <set>

#include "base/fail.h"
#include "data/images/raster.h"
#include "io/input_files.h"
#include "shoal/detail/wording.h"
#include "shoal/images.h"

namespace shoal {
namespace detail {
namespace {

namespace fs = std::filesystem;

/// A folder with only its images, and the subfolders that lead to some.
struct ImageTree {
  fs::path path;
  std::vector<fs::path> images{};
  std::vector<ImageTree> subfolders{};

  [[nodiscard]] std::string name() const { return path.filename().string(); }
  [[nodiscard]] std::vector<fs::path> all_images() const {
    std::vector<fs::path> all = images;
    for (const ImageTree& subfolder : subfolders)
      std::ranges::move(subfolder.all_images(), std::back_inserter(all));
    return all;
  }
};

/// In the order in which a part is preferred for validation.
enum class Part : std::uint8_t { training, validation, test, none };

/// By a word of the name, as in "Training Set", "seg_train" and "val2017".
Part part_named(const std::string& name) {
  static const std::map<std::string, Part> kWords{
      {"train", Part::training},   {"training", Part::training},   {"val", Part::validation},
      {"valid", Part::validation}, {"validate", Part::validation}, {"validation", Part::validation},
      {"dev", Part::validation},   {"eval", Part::validation},     {"evaluation", Part::validation},
      {"test", Part::test},        {"testing", Part::test}};
  std::string word;
  for (const unsigned char letter : name + ' ') {
    if (std::isalpha(letter) != 0) {
      word.push_back(static_cast<char>(std::tolower(letter)));
      continue;
    }
    for (const std::string_view ending : {"dataset", "set", "data", "images"}) {
      if (word.ends_with(ending)) word.resize(word.size() - ending.size());
    }
    if (kWords.contains(word)) return kWords.at(word);
    word.clear();
  }
  return Part::none;
}

class Lister {
 public:
  explicit Lister(const std::vector<std::string>& classes) : classes_(classes) {}

  ImageTree scan(const fs::path& folder) {
    ImageTree root{folder};
    for (const fs::path& file : files_below(folder)) {
      if (!data::is_image_file(file)) {
        other_files_.push_back(file);
        continue;
      }
      // The files of one subfolder follow each other.
      ImageTree* node = &root;
      for (const fs::path& step : file.lexically_relative(folder).parent_path()) {
        if (node->subfolders.empty() || node->subfolders.back().path.filename() != step)
          node->subfolders.push_back({node->path / step});
        node = &node->subfolders.back();
      }
      node->images.push_back(file);
    }
    return root;
  }

  void add(const fs::path& path) {
    if (!is_folder(path)) {
      const std::string label = fs::absolute(path).lexically_normal().parent_path().filename().string();
      data::is_image_file(path) ? listing_.training.push_back({path, label}) : other_files_.push_back(path);
      return;
    }
    const ImageTree whole = scan(path);
    const ImageTree& root = unwrapped(whole);
    if (root.subfolders.empty())
      fail("{} has no subfolder with images. Give each class a subfolder of its images.", path.string());
    if (!add_parts(root)) add_classes(root, listing_.training);
    std::ranges::move(whole.all_images(), std::back_inserter(unused_));
  }

  ImageListing finish() {
    std::set<std::string_view> used;
    for (const auto* part : {&listing_.training, &listing_.validation}) {
      for (const LabelledFile& file : *part) {
        if (!used.insert(file.path.native()).second)
          fail("{} is named twice. Name each file once.", file.path.string());
      }
    }
    std::erase_if(unused_, [&](const fs::path& image) { return used.contains(image.native()); });
    tell(other_files_, "file", "that are no images");
    tell(unused_, "image", "outside the classes that train and validate");
    return std::move(listing_);
  }

  void tell(const std::vector<fs::path>& files, std::string_view noun, std::string_view which) {
    if (files.empty()) return;
    listing_.notes.push_back(fmt::format("Passed over files {}: {}. The first is {}.", which,
                                         count_of(std::ssize(files), noun), files.front().string()));
  }

 private:
  /// Archives often unpack into a folder of their own name, also within each part.
  [[nodiscard]] const ImageTree& unwrapped(const ImageTree& tree) const {
    const ImageTree* inner = &tree;
    while (inner->subfolders.size() == 1 && !inner->subfolders.front().subfolders.empty() &&
           std::ranges::count(classes_, inner->subfolders.front().name()) == 0)
      inner = &inner->subfolders.front();
    return *inner;
  }

  /// False if the subfolders are classes. A folder train/ of images alone may be that of railway trains.
  bool add_parts(const ImageTree& root) {
    std::multimap<Part, const ImageTree*> parts;
    for (const ImageTree& subfolder : root.subfolders)
      parts.emplace(part_named(subfolder.name()), &subfolder);
    const std::size_t named = parts.size() - parts.count(Part::none);
    const ImageTree& first = *parts.begin()->second;
    if (std::ranges::count(classes_, first.name()) > 0) return false;
    const bool has_classes =
        parts.contains(Part::training) && !first.subfolders.empty() && (first.images.empty() || named >= 2);
    if (!has_classes && (named < 2 || named < parts.size())) return false;

    const ImageTree& training = unwrapped(first);
    // A competition's test images have no classes, or one folder for all.
    const auto is_labelled = [&](const auto& part) {
      return part.first != Part::training &&
             std::ranges::any_of(unwrapped(*part.second).subfolders, [&](const ImageTree& own) {
               return std::ranges::count(training.subfolders, own.name(), &ImageTree::name) > 0;
             });
    };
    const auto chosen = std::ranges::find_if(parts, is_labelled);
    const ImageTree* validation = chosen == parts.end() ? nullptr : chosen->second;
    if (!has_classes || parts.count(Part::training) > 1 || (named < 2 && validation == nullptr)) {
      fail(
          "{}: its subfolder {} is named like a part of the data, and may be a class. Name the part that "
          "trains, "
          "which needs a subfolder for each class, or rename the class.",
          root.path.string(), first.name());
    }
    add_classes(training, listing_.training);
    if (validation != nullptr) add_classes(unwrapped(*validation), listing_.validation);
    if (validation != nullptr)
      listing_.notes.push_back(
          fmt::format("{} trains, and {} validates.", first.path.string(), validation->path.string()));
    return true;
  }

  static void add_classes(const ImageTree& root, std::vector<LabelledFile>& files) {
    for (const ImageTree& subfolder : root.subfolders) {
      std::vector<fs::path> images = subfolder.all_images();
      std::ranges::sort(images);
      for (fs::path& image : images) files.push_back({std::move(image), subfolder.name()});
    }
  }

  const std::vector<std::string>& classes_;
  ImageListing listing_;
  /// `unused_` has all images of the folders until `finish`.
  std::vector<fs::path> other_files_, unused_;
};

}  // namespace

ImageListing list_by_class(const Paths& paths, const std::vector<std::string>& classes) {
  Lister lister(classes);
  for (const fs::path& path : match_paths(paths)) lister.add(path);
  ImageListing listing = lister.finish();
  if (listing.training.empty())
    fail("{} holds no images. Name a folder with a subfolder for each class.", paths.name());
  return listing;
}

}  // namespace detail

namespace data {

bool is_image_file(const std::filesystem::path& file) {
  // A file that is named like an image and is none has to be reported, and so has a format that Shoal lacks.
  static const std::set<std::string> kExtensions{".avif", ".bmp",  ".gif", ".heic", ".heif", ".jfif",
                                                 ".jp2",  ".jpeg", ".jpg", ".jxl",  ".pbm",  ".pgm",
                                                 ".png",  ".ppm",  ".tif", ".tiff", ".webp"};
  if (kExtensions.contains(detail::extension_of(file))) return true;
  if (std::error_code ignored; !std::filesystem::is_regular_file(file, ignored)) return false;
  std::string start(detail::kImageSignatureBytes, '\0');
  start.resize(detail::File::open_to_read(file).read(std::as_writable_bytes(std::span(start))));
  return detail::is_image(start);
}

std::vector<std::filesystem::path> list_images(const Paths& paths, std::int64_t* passed_over) {
  std::vector<std::filesystem::path> files =
      detail::list_files(paths, [](const auto& folder) { return detail::files_below(folder); });
  // A file that is named on its own is meant, whatever it is.
  const auto others = std::erase_if(files, [&](const std::filesystem::path& file) {
    return !is_image_file(file) && std::ranges::count(paths.entries, file.string()) == 0;
  });
  if (passed_over != nullptr) *passed_over = static_cast<std::int64_t>(others);
  if (files.empty()) detail::fail("{} holds no images. Name a folder that does, or a file.", paths.name());
  return files;
}

}  // namespace data
}  // namespace shoal
