// The commands that use a trained run.

#include <cmath>

#include "built_in.h"
#include "commands.h"
#include "data_kind.h"
#include "output.h"
#include "shoal/pretrained.h"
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
  figures.emplace(figures.begin(), model.spec.reads_text() ? model.token_noun() + "s" : "examples",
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
  const std::optional<std::int32_t> end = vocabulary.end_of_text();
  // The first character by code point is the line end or the space, where the text has one.
  const std::vector<std::int32_t> prompt = arguments.prompt.empty()
                                               ? std::vector{end.value_or(0)}
                                               : vocabulary.encode(arguments.prompt, "--prompt");
  models::Generator generator(model.network, prompt, arguments.sampling);
  print_result(arguments.prompt);
  std::vector<std::int32_t> unprinted;
  for (std::int64_t i = 0; i < arguments.length; ++i) {
    const std::int32_t token = generator.next();
    if (token == end) break;
    unprinted.push_back(token);
    // A token may end within a character.
    if (const std::string text = vocabulary.decode(unprinted); !text.ends_with("\uFFFD")) {
      print_result(text);
      unprinted.clear();
    }
  }
  print_result(vocabulary.decode(unprinted) + '\n');
}

void export_model(const std::string& run, const std::string& out) {
  if (out.empty()) refuse("--out is empty. Name a folder for the model.");
  const BuiltIn model = BuiltIn::load(run);
  if (model.spec.kind != "gpt" || !model.vocabulary)
    refuse(
        "{} is no gpt, and transformers has no model of the kind {}. Its model.safetensors holds the weights "
        "by name.",
        run, model.spec.kind);
  models::save_gpt2(out, {model.spec, model.network, *model.vocabulary});
  print_log(fmt::format("Wrote {}, for AutoModelForCausalLM and AutoTokenizer.", out));
}

}  // namespace shoal::cli
