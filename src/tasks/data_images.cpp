// Images and arrays for the tasks: folders by class, IDX, CIFAR-10 and NumPy's files.

#include <algorithm>
#include <filesystem>

#include <fmt/format.h>

#include "base/text.h"
#include "io/csv.h"
#include "io/input_files.h"
#include "shoal/images.h"
#include "shoal/model_family.h"
#include "shoal/npy.h"
#include "tasks/data_kind.h"
#include "tasks/holdout.h"
#include "tasks/predictor.h"

namespace shoal::tasks {
namespace {

namespace fs = std::filesystem;

enum class Layout : std::uint8_t { idx, cifar, npz, by_class };

Layout layout_of(const fs::path& path) {
  if (!detail::is_folder(path)) {
    if (has_extension(path.string(), {".npz"})) return Layout::npz;
    fail(
        "{} is not a folder of images or an .npz file. If it is a table, name the column to predict with "
        "--target.",
        path.string());
  }
  bool has_subfolders = false;
  bool has_npz = false;
  for (const fs::path& entry : detail::entries_of(path)) {
    const std::string name = entry.filename().string();
    if (name.find("-ubyte") != std::string::npos) return Layout::idx;
    if (name.starts_with("data_batch_1.bin")) return Layout::cifar;
    if (name == "data_batch_1")
      fail("{} is CIFAR-10's Python version. Fetch its binary version.", path.string());
    has_subfolders = has_subfolders || detail::is_folder(entry);
    has_npz = has_npz || has_extension(name, {".npz"});
  }
  if (!has_subfolders && !has_npz) {
    fail(
        "{} has no subfolder of images for each class, and no IDX, CIFAR-10 or .npz files. If it holds "
        "tables, "
        "name the column to predict with --target.",
        path.string());
  }
  return has_subfolders ? Layout::by_class : Layout::npz;
}

Layout layout_of(const Paths& data) {
  const std::vector<fs::path> paths = detail::match_paths(data);
  if (std::ranges::any_of(
          paths, [](const fs::path& path) { return !detail::is_folder(path) && data::is_image_file(path); }))
    return Layout::by_class;
  const Layout layout = layout_of(paths.front());
  for (const fs::path& path : paths) {
    if (layout_of(path) != layout)
      fail("{} and {} hold data of different kinds. Name one kind.", paths.front().string(), path.string());
  }
  return layout;
}

/// A folder's name cannot hold a slash.
std::vector<std::string> class_names(const SavedModel& model) {
  std::vector<std::string> names;
  if (!model.data_notes.contains(kClassesKey)) return names;
  for (const fs::path& name : fs::path(model.data_notes.at(kClassesKey))) names.push_back(name.string());
  if (std::ssize(names) != model.spec.outputs)
    fail("the model's classes do not match its outputs. Restore it from a copy.");
  return names;
}

Shape parse_size(const std::string& text) {
  std::string list = text;
  std::ranges::replace(list, 'x', ',');
  Shape size;
  parse_setting({list, "--image-size", 1}, size);
  if (size.size() == 1) size.push_back(size.front());
  if (size.size() != 2) fail("--image-size is \"{}\". Write a height and a width, such as 48x64.", text);
  return size;
}

void check_fits(const SavedModel& model, const data::Images& images, const std::string& path) {
  if (images.shape == model.spec.input) return;
  fail("{}: the images are {}, but the model takes {}. Pass images of that size.", path,
       to_string(images.shape), to_string(model.spec.input));
}

double white_level_of(const SavedModel& model) {
  double level = data::kWhiteOf16Bits;
  if (model.data_notes.contains(kWhiteLevelKey))
    parse_setting({model.data_notes.at(kWhiteLevelKey), "the model's white level", 1}, level);
  return level;
}

data::ImageFit fit_of(const SavedModel& model) {
  data::ImageFit fit;
  if (!model.data_notes.contains(kImageFitKey)) return fit;
  const auto note =
      models::ModelConfig::from_json(model.data_notes.at(kImageFitKey), "the model's image fit");
  return {note.get("crop", 0.0),
          note.get("bicubic", true) ? data::ImageFilter::bicubic : data::ImageFilter::bilinear,
          note.get("rounds_offset", false)};
}

data::ImageReading reading_for(const SavedModel& model, bool skip_bad, const Log& log) {
  return {white_level_of(model), skip_bad, log, fit_of(model)};
}

/// What is wanted of labelled data. `shape` and `classes` may be empty and 0, for the data to decide.
struct Wanted {
  Shape shape;
  std::int64_t classes;
  data::Holdout holdout;
  data::ImageReading reading;
  /// Whether the part that trains has to be read where the data has one that validates.
  bool needs_training = true;
};

data::SplitImages read_arrays(const fs::path& path, Layout layout, const Wanted& wanted) {
  if (layout == Layout::cifar) return data::read_cifar10_folder(path);
  if (layout == Layout::npz) return data::read_npz_split(path, wanted.holdout, wanted.classes);
  if (!wanted.needs_training)
    return {{}, data::read_idx_folder(path, data::Split::validation, wanted.classes)};
  const data::Images training = data::read_idx_folder(path, data::Split::training, wanted.classes);
  return {training, data::read_idx_folder(path, data::Split::validation, training.classes)};
}

data::SplitImages read_split(const Paths& data, const SavedModel& model, const Wanted& wanted) {
  const Layout layout = layout_of(data);
  if (layout == Layout::by_class)
    return data::read_image_folder(data, {wanted.shape, class_names(model), wanted.holdout, wanted.reading});
  std::optional<data::SplitImages> all;
  std::vector<Source> training;
  std::vector<Source> validation;
  for (const fs::path& path : layout == Layout::npz ? numpy_files(data) : detail::match_paths(data)) {
    const data::SplitImages own = read_arrays(path, layout, wanted);
    if (!all) all = own;
    if (own.held_out != all->held_out)
      fail("{} has {} part that validates, unlike the files before it. Give all one, or none.", path.string(),
           own.held_out ? "no" : "a");
    all->training.classes = all->validation.classes =
        std::max(all->validation.classes, own.validation.classes);
    training.push_back(own.training.examples);
    validation.push_back(own.validation.examples);
  }
  all.value().training.examples = data::join(training);
  all->validation.examples = data::join(validation);
  return *all;
}

/// Both parts of labelled data for a model whose sizes are known.
TrainingData read_for(const SavedModel& model, const Paths& data, const data::Holdout& holdout, bool skip_bad,
                      const Log& log) {
  const data::SplitImages images =
      read_split(data, model,
                 {model.spec.input, model.spec.outputs, holdout, reading_for(model, skip_bad, log),
                  /*needs_training=*/false});
  check_fits(model, images.validation, data.name());
  if (images.validation.classes != model.spec.outputs)
    fail("{} has {} classes, but the model has {}. Pass data of its classes.", data.name(),
         images.validation.classes, model.spec.outputs);
  return {images.training.examples, images.validation.examples, lines_of(images.notes, "", "\n")};
}

std::string describe_classes(const std::vector<std::string>& names) {
  constexpr std::size_t kListed = 20;
  if (names.empty()) return "";
  return fmt::format("\n  Classes: {}{}.",
                     detail::join(std::span(names).first(std::min(names.size(), kListed)), detail::quote),
                     names.size() > kListed ? fmt::format(" and {} more", names.size() - kListed) : "");
}

data::Images read_unlabelled(const fs::path& file) {
  if (has_extension(file.string(), {".npy", ".npz"})) return data::read_numpy_inputs(file);
  return has_extension(file.string(), {".bin", ".bin.gz"}) ? data::read_cifar10_files(file.string())
                                                           : data::read_idx_images(file);
}

/// Calls `take` with the cells of the predictions for each batch of `images`.
void predict_classes(const data::Images& images, Predictor& predictor,
                     const std::function<void(std::vector<std::vector<Setting>>)>& take) {
  const std::vector<std::string>& names = predictor.signature().labels;
  predictor.for_each_batch(
      images.examples, [&](const data::Examples& /*batch*/, const serve::Prediction& prediction) {
        const std::vector<float> probabilities = prediction.outputs.to_vector<float>();
        std::vector<std::vector<Setting>> rows;
        for (auto row = probabilities.begin(); row != probabilities.end(); row += std::ssize(names)) {
          const auto best = std::max_element(row, row + std::ssize(names));
          rows.push_back({names[best - row], double{*best}});
        }
        take(std::move(rows));
      });
}

void predict_files(const PredictOptions& options, const SavedModel& model, Predictor& predictor,
                   const Observer& observer) {
  std::int64_t passed_over = 0;
  const std::vector<fs::path> files = data::list_images(options.data, &passed_over);
  std::map<std::int64_t, std::string> skipped;
  const data::Images images = data::read_image_files(
      files, model.spec.input, reading_for(model, options.skip_bad_images, observer.log), &skipped);
  if (passed_over > 0)
    observer.log(fmt::format("Passed over files that are no images: {}.", count_of(passed_over, "file")));
  if (!skipped.empty())
    observer.log(fmt::format("Skipped {}. The first is {}", count_of(std::ssize(skipped), "bad image"),
                             skipped.begin()->second));
  Predictions part{{"file", "prediction", "probability"}, {}, true};
  std::int64_t next = 0;
  const auto add_skipped = [&] {
    for (; skipped.contains(next); ++next)
      part.rows.push_back({files[next].string(), std::string(), std::string()});
  };
  add_skipped();
  observer.on_predictions(part);
  predict_classes(images, predictor, [&](std::vector<std::vector<Setting>> rows) {
    part.rows.clear();
    for (std::vector<Setting>& cells : rows) {
      cells.insert(cells.begin(), files[next++].string());
      part.rows.push_back(std::move(cells));
      add_skipped();
    }
    observer.on_predictions(part);
  });
}

class ImageKind final : public DataKind {
  TrainingData read_training(const RunSettings& settings, SavedModel& model) const override {
    const ReadingSettings& input = settings.reading;
    if (!input.image_size.empty() && layout_of(settings.data) != Layout::by_class)
      fail("--image-size is for folders of image files. Leave it out.");
    Shape shape = input.image_size.empty() ? model.spec.input : parse_size(input.image_size);
    if (shape.size() == 2 && model.spec.input.size() == 3) shape.push_back(model.spec.input.back());
    // Such a model takes the data's own classes, with a new head if need be, and images of any size.
    const bool follows_data = !models::find_family(model.spec.kind).head.empty();
    if (follows_data) {
      model.spec.outputs = 0;
      model.data_notes.erase(kClassesKey);
    }
    const std::int64_t classes = settings.classes != 0 ? settings.classes : model.spec.outputs;
    // Starting weights keep the white level that they learnt with.
    data::ImageReading reading = reading_for(model, input.skip_bad_images, settings.trainer.log);
    if (model.spec.input.empty() || (follows_data && !model.data_notes.contains(kWhiteLevelKey)))
      reading.white_level = 0;
    const data::SplitImages images =
        read_split(settings.data, model, {shape, classes, holdout_of(settings, model), reading});
    const std::string name = settings.data.name();
    if (!images.held_out && input.validation_share)
      fail("{} has its own part that validates. Leave out --val-share.", name);
    if (settings.classes != 0 && settings.classes != images.training.classes)
      fail("{} has {} classes. Leave out --classes.", name, images.training.classes);

    if (model.spec.input.empty() || follows_data) model.spec.input = images.training.shape;
    model.spec.outputs = images.training.classes;
    if (!images.classes.empty())
      model.data_notes[kClassesKey] = fmt::format("{}", fmt::join(images.classes, "/"));
    if (images.white_level != data::kWhiteOf16Bits)
      model.data_notes[kWhiteLevelKey] = fmt::format("{}", images.white_level);
    model.data_notes.erase(kInputTypeKey);
    if (images.training.examples.size > 0 &&
        images.training.examples.read(std::vector<std::int64_t>{0}).inputs.dtype() != DType::u8)
      model.data_notes[kInputTypeKey] = name_of(DType::f32);
    check_fits(model, images.training, name);
    check_fits(model, images.validation, name);
    TrainingData data{images.training.examples, images.validation.examples, ""};
    std::string notes = describe_classes(images.classes) + lines_of(images.notes, "\n  ", "");
    if (!input.validation_data.empty()) {
      const TrainingData other =
          read_for(model, input.validation_data, {.share = 0}, input.skip_bad_images, settings.trainer.log);
      if (!other.description.empty())
        notes += "\n  --val-data: " + other.description.substr(0, other.description.size() - 1);
      data.validation = other.validation.size > 0 ? other.validation : other.training;
    }
    accept_split(data, settings, images.held_out && input.validation_data.empty(), model);
    const char* noun = model.spec.input.size() == 3 ? "image" : "example";
    data.description = fmt::format("{} of {} in {} classes, and {} to validate.{}",
                                   count_of(data.training.size, noun), fmt::join(model.spec.input, "x"),
                                   model.spec.outputs, count_of(data.validation.size, noun), notes);
    return data;
  }

  [[nodiscard]] TrainingData read_parts(const EvaluateOptions& options, const SavedModel& model,
                                        const data::Holdout& holdout, const Log& log) const override {
    TrainingData parts = read_for(model, options.data, holdout, options.skip_bad_images, log);
    if (options.whole && parts.validation.size > 0)
      fail("{} has its own part that validates, which is scored. Leave out --whole.", options.data.name());
    return parts;
  }

  [[nodiscard]] serve::Signature signature(const SavedModel& model,
                                           const std::string& /*name*/) const override {
    serve::Signature signature{model.data_notes.contains(kInputTypeKey) ? DType::f32 : DType::u8,
                               model.spec.input, class_names(model)};
    while (std::ssize(signature.labels) < model.spec.outputs)
      signature.labels.push_back(std::to_string(signature.labels.size()));
    signature.white_level = white_level_of(model);
    signature.fit = fit_of(model);
    return signature;
  }

  void predict(const PredictOptions& options, const SavedModel& model, Predictor& predictor,
               const Observer& observer) const override {
    if (!options.id.empty())
      fail("--id is for tables, and {} classifies images. Leave it out.", options.models.folders.front());
    const std::vector<fs::path> all =
        detail::list_files(options.data, [](const fs::path& folder) { return detail::files_below(folder); });
    if (std::ranges::any_of(all, data::is_image_file))
      return predict_files(options, model, predictor, observer);
    for (const fs::path& file : numpy_files(options.data)) {
      const data::Images images = read_unlabelled(file);
      check_fits(model, images, file.string());
      predict_classes(images, predictor, [&](std::vector<std::vector<Setting>> rows) {
        observer.on_predictions({{"prediction", "probability"}, std::move(rows), true});
      });
    }
  }
};

}  // namespace

SavedModel saved_model_of(models::ImageClassifier classifier) {
  SavedModel model{std::move(classifier.spec), std::nullopt, std::move(classifier.network)};
  for (std::string& label : classifier.labels) std::ranges::replace(label, '/', '|');
  if (!classifier.labels.empty())
    model.data_notes[kClassesKey] = fmt::format("{}", fmt::join(classifier.labels, "/"));
  const data::ImageFit& fit = classifier.fit;
  model.data_notes[kImageFitKey] = fmt::format(R"({{"crop":{},"bicubic":{},"rounds_offset":{}}})", fit.crop,
                                               fit.filter == data::ImageFilter::bicubic, fit.rounds_offset);
  return model;
}

const DataKind& image_kind() {
  static const ImageKind kind;
  return kind;
}

}  // namespace shoal::tasks
