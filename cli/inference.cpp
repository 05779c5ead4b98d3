// The commands that use a trained run.

#include <cmath>

#include "built_in.h"
#include "commands.h"
#include "data_kind.h"
#include "output.h"
#include "values.h"

namespace shoal::cli {

void eval(const EvalArguments& arguments, const Hardware& hardware) {
  const std::vector<Device> devices = hardware.start();
  const BuiltIn model = BuiltIn::load(arguments.run);
  const DataKind& kind = kind_of(model);
  const data::Source<data::Examples> source = kind.read_scored(arguments, model);
  const EvaluationOptions options = scoring_options(model, devices, hardware.wait());
  const Evaluation result = evaluate(model.network, &loss_of, source, options);
  Figures figures = kind.scores(model, source, result, options);
  figures.emplace(figures.begin(), model.spec.reads_text() ? "characters" : "examples",
                  std::to_string(std::llround(result.count)));
  print_figures(figures, arguments.json);
}

void predict(const PredictArguments& arguments, const Hardware& hardware) {
  const std::vector<Device> devices = hardware.start();
  const BuiltIn model = BuiltIn::load(arguments.run);
  kind_of(model).predict(arguments, model, scoring_options(model, devices, hardware.wait()));
}

void generate(const GenerateArguments& arguments, const Hardware& hardware) {
  std::ignore = hardware.start();
  const BuiltIn model = BuiltIn::load(arguments.run);
  if (!model.vocabulary)
    refuse("{} is no model of text. Use `shoal predict`, or train a gpt or an lstm.", arguments.run);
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
