// Images for the commands.

#include <fmt/format.h>

#include "data_kind.h"
#include "shoal/math.h"

namespace shoal::cli {
namespace {

void check_fits(const BuiltIn& model, const data::Images& images, const std::string& path) {
  if (images.shape == model.spec.input) return;
  refuse("{}: the images are {}, but the model takes {}. Pass images of that size.", path,
         to_string(images.shape), to_string(model.spec.input));
}

class ImageKind final : public DataKind {
  TrainingData read_training(TrainSettings& settings, const Choices& /*choices*/,
                             BuiltIn& model) const override {
    const std::int64_t classes = settings.classes != 0 ? settings.classes : model.spec.outputs;
    const data::Images training = data::read_idx_folder(settings.data, data::Split::training, classes);
    const data::Images validation =
        data::read_idx_folder(settings.data, data::Split::validation, training.classes);
    if (model.spec.input.empty()) model.spec.input = training.shape;
    model.spec.outputs = training.classes;
    check_fits(model, training, settings.data);
    check_fits(model, validation, settings.data);
    return {training.examples, validation.examples,
            fmt::format("{} of {} in {} classes, and {} to validate.",
                        count_of(training.examples.size, "image"), fmt::join(training.shape, "x"),
                        training.classes, count_of(validation.examples.size, "image"))};
  }

  [[nodiscard]] data::Source<data::Examples> read_scored(const EvalArguments& arguments,
                                                         const BuiltIn& model) const override {
    if (arguments.whole)
      refuse("--whole is for text, and {} classifies images. Leave it out.", arguments.run);
    const data::Images images =
        data::read_idx_folder(arguments.data, data::Split::validation, model.spec.outputs);
    check_fits(model, images, arguments.data);
    return images.examples;
  }

  void predict(const PredictArguments& arguments, const BuiltIn& model,
               const EvaluationOptions& options) const override {
    const data::Images images = data::read_idx_images(arguments.data);
    check_fits(model, images, arguments.data);
    const auto classify = [](const models::Network& network, const data::Examples& batch) {
      nn::Pass pass = nn::Pass::evaluation();
      const Array logits = network(batch.inputs, pass);
      return std::pair{argmax(logits), max(softmax(logits), -1)};
    };
    const auto [best, probability] = shoal::predict(model.network, classify, images.examples, options);
    const std::vector<std::int32_t> classes = best.to_vector<std::int32_t>();
    const std::vector<float> probabilities = probability.to_vector<float>();
    std::string csv = "prediction,probability\n";
    for (std::size_t row = 0; row < classes.size(); ++row) {
      csv += fmt::format("{},{:.4f}\n", classes[row], probabilities[row]);
    }
    print_result(csv);
  }
};

}  // namespace

const DataKind& image_kind() {
  static const ImageKind kind;
  return kind;
}

}  // namespace shoal::cli
