// The commands that use a trained run.

#include <cmath>
#include <utility>

#include "built_in.h"
#include "commands.h"
#include "output.h"
#include "shoal/math.h"
#include "values.h"

namespace shoal::cli {
namespace {

data::Source<data::Examples> read_scored(const BuiltIn& model, const EvalArguments& arguments) {
  if (model.spec.reads_text()) {
    const data::Text text(arguments.data, model.vocabulary);
    return arguments.whole ? text.whole(model.spec.context) : text.validation(model.spec.context);
  }
  if (arguments.whole) refuse("--whole is for text, and {} classifies images. Leave it out.", arguments.run);
  const data::Images images =
      data::read_idx_folder(arguments.data, data::Split::validation, model.spec.outputs);
  model.check_fits(images, arguments.data);
  return images.examples;
}

EvaluationOptions options_for(const BuiltIn& model, std::vector<Device> devices, const Hardware& hardware) {
  return {2 * model.efficient_examples(), std::move(devices), hardware.wait()};
}

}  // namespace

void eval(const EvalArguments& arguments, const Hardware& hardware) {
  const std::vector<Device> devices = hardware.start();
  const BuiltIn model = BuiltIn::load(arguments.run);
  const Evaluation result =
      evaluate(model.network, &loss_of, read_scored(model, arguments), options_for(model, devices, hardware));
  print_figures(
      {{model.spec.reads_text() ? "characters" : "examples", std::to_string(std::llround(result.count))},
       {"loss", figure(result.loss)},
       {"accuracy", figure(result.metrics.at("accuracy"))}},
      arguments.json);
}

void predict(const PredictArguments& arguments, const Hardware& hardware) {
  const std::vector<Device> devices = hardware.start();
  const BuiltIn model = BuiltIn::load(arguments.run);
  if (model.spec.reads_text())
    refuse("{} is a model of text. Use `shoal generate` or `shoal eval`.", arguments.run);
  const data::Images images = data::read_idx_images(arguments.data);
  model.check_fits(images, arguments.data);

  const auto classify = [](const models::Network& network, const data::Examples& batch) {
    nn::Pass pass = nn::Pass::evaluation();
    const Array logits = network(batch.inputs, pass);
    return std::pair{argmax(logits), max(softmax(logits), -1)};
  };
  const auto [best, probability] =
      shoal::predict(model.network, classify, images.examples, options_for(model, devices, hardware));
  const std::vector<std::int32_t> classes = best.to_vector<std::int32_t>();
  const std::vector<float> probabilities = probability.to_vector<float>();
  std::string csv = "prediction,probability\n";
  for (std::size_t row = 0; row < classes.size(); ++row) {
    csv += fmt::format("{},{:.4f}\n", classes[row], probabilities[row]);
  }
  print_result(csv);
}

void generate(const GenerateArguments& arguments, const Hardware& hardware) {
  std::ignore = hardware.start();
  const BuiltIn model = BuiltIn::load(arguments.run);
  if (!model.vocabulary)
    refuse("{} classifies images. Use `shoal predict`, or train a gpt or an lstm.", arguments.run);
  const data::Vocabulary& vocabulary = *model.vocabulary;
  // The first character by code point is the line end or the space, where the text has one.
  const std::vector<std::int32_t> prompt = arguments.prompt.empty()
                                               ? std::vector<std::int32_t>{0}
                                               : vocabulary.encode(arguments.prompt, "--prompt");
  models::Generator generator(model.network, prompt, arguments.sampling);
  print_result(arguments.prompt);
  for (std::int64_t i = 0; i < arguments.length; ++i)
    print_result(vocabulary.decode(std::array{generator.next()}));
  print_result("\n");
}

}  // namespace shoal::cli
