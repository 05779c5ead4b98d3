// Text for the commands.

#include <filesystem>

#include "data_kind.h"

namespace shoal::cli {
namespace {

class TextKind final : public DataKind {
  TrainingData read_training(TrainSettings& settings, const Choices& /*choices*/,
                             BuiltIn& model) const override {
    if (settings.classes != 0) refuse("--classes is for images: a text has one per character. Leave it out.");
    if (std::error_code ignored; std::filesystem::is_directory(settings.data, ignored)) {
      refuse("{} is a folder, and {} learns from text. Pass a UTF-8 file, or train mlp or cnn on images.",
             settings.data, settings.model);
    }
    const data::Text text(settings.data, model.vocabulary);
    model.vocabulary = text.vocabulary();
    model.spec.outputs = text.vocabulary().size();
    return {text.training(model.spec.context), text.validation(model.spec.context),
            fmt::format("{}, {} of them distinct; the last tenth validates.",
                        count_of(text.size(), "character"), model.spec.outputs)};
  }

  [[nodiscard]] data::Source<data::Examples> read_scored(const EvalArguments& arguments,
                                                         const BuiltIn& model) const override {
    const data::Text text(arguments.data, model.vocabulary);
    return arguments.whole ? text.whole(model.spec.context) : text.validation(model.spec.context);
  }

  void predict(const PredictArguments& arguments, const BuiltIn& /*model*/,
               const EvaluationOptions& /*options*/) const override {
    refuse("{} is a model of text. Use `shoal generate` or `shoal eval`.", arguments.run);
  }
};

}  // namespace

const DataKind& text_kind() {
  static const TextKind kind;
  return kind;
}

}  // namespace shoal::cli
