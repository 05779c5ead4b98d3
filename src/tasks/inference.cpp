// The tasks that use a trained model.

#include <cmath>
#include <utility>

#include "shoal/detail/source_progress.h"
#include "shoal/model_family.h"
#include "tasks/holdout.h"
#include "tasks/scorer.h"

namespace shoal::tasks {
namespace {

Figures evaluate_alone(const SavedModel& model, const Source& source, const EvaluationOptions& options,
                       const Log& log) {
  const Evaluation result =
      shoal::evaluate(model.network, &loss_of, detail::with_progress(source, "Scoring", log), options);
  Figures figures{{model.spec.reads_text() ? model.token_noun() + "s" : "examples",
                   std::int64_t{std::llround(result.count)}}};
  append(figures, figures_of(result));
  append(figures, baseline_figures(baseline_accuracy(model, source)));
  if (model.data_notes.contains(kTableKey))
    append(figures, score(model, source, options.devices, options.wait).table_figures());
  return figures;
}

Figures all_figures(const Scorer& scorer, const Figures& baseline) {
  Figures figures{{"examples", scorer.examples()}};
  for (const Figures& more : {scorer.basic_figures(), baseline, scorer.table_figures()})
    append(figures, more);
  return figures;
}

}  // namespace

Scores evaluate(const EvaluateOptions& options, const Observer& observer) {
  const DeviceLease lease(options.hardware);
  const ModelSet models = load_models(ModelFolders(options.models), observer.log);
  const WaitLimit wait = lease.wait(observer.cancellation());
  const serve::EnsembleOptions ensemble =
      ensemble_options(options.models, lease.devices(), wait, observer.log);
  if (const SavedModel& first = models.front().model; is_alone(models, options.models))
    return {evaluate_alone(first, held_out_or_all(options, first, observer.log),
                           scoring_options(first, lease.devices(), wait), observer.log)};

  Predictor predictor(models, ensemble);
  std::vector<const SavedModel*> members;
  for (const NamedModel& member : models) members.push_back(&member.model);
  const Source source = held_out_or_all(options, predictor.front(), members, observer.log);
  Scorer joint(predictor.signature(), source.size);
  std::vector<Scorer> scorers(models.size(), joint);
  predictor.for_each_batch(detail::with_progress(source, "Scoring", observer.log),
                           [&](const data::Examples& batch, const serve::Prediction& prediction) {
                             for (std::size_t i = 0; i < models.size(); ++i) {
                               if (prediction.members[i].defined())
                                 scorers[i].add(batch, prediction.members[i]);
                             }
                             joint.add(batch, prediction.outputs);
                           });
  predictor.report_missing(observer.log);
  const Figures baseline = baseline_figures(baseline_accuracy(predictor.front(), source));
  Scores scores{all_figures(joint, baseline)};
  for (std::size_t i = 0; i < models.size(); ++i)
    scores.members.emplace_back(models[i].name, all_figures(scorers[i], baseline));
  return scores;
}

Predictions predict(const PredictOptions& options, const Observer& observer) {
  Predictions all;
  Observer collecting = observer;
  collecting.on_predictions = [&](const Predictions& part) {
    all.columns = part.columns;
    all.has_probabilities = part.has_probabilities;
    if (observer.on_predictions) return observer.on_predictions(part);
    all.rows.insert(all.rows.end(), part.rows.begin(), part.rows.end());
  };
  const DeviceLease lease(options.hardware);
  const ModelSet models = load_models(ModelFolders(options.models), observer.log);
  Predictor predictor(models, ensemble_options(options.models, lease.devices(),
                                               lease.wait(observer.cancellation()), observer.log));
  kind_of(predictor.front()).predict(options, predictor.front(), predictor, collecting);
  predictor.report_missing(observer.log);
  return all;
}

std::string generate(const GenerateOptions& options, const Observer& observer) {
  const DeviceLease lease(options.hardware);
  const SavedModel model = load_named(options.model, observer.log);
  if (!model.vocabulary)
    fail("{} is no model of text. Use `shoal predict`, or train a llama, a gpt or an lstm.", options.model);
  const CancellationToken token = observer.cancellation();
  std::string text;
  const auto take = [&](const std::string& part) {
    if (token.cancelled()) fail<Cancelled>("cancelled while generating text.");
    text += part;
    observer.on_text(part);
  };
  models::TextRequest request = options.text;
  if (!options.system.empty() && !options.chat) fail("--system is for a chat. Leave it out, or pass --chat.");
  if (options.chat) {
    if (request.prompt.empty()) fail("--chat needs what the user says. Pass it as --prompt.");
    if (!options.system.empty()) request.messages.push_back({"system", options.system});
    request.messages.push_back({"user", std::exchange(request.prompt, "")});
    request.needs_whole_prompt = request.ends_with_context = true;
  }
  models::continue_text({model.spec, model.network, *model.vocabulary}, request, take, lease.devices());
  return text;
}

std::filesystem::path export_model(const ExportOptions& options, const Observer& observer) {
  if (options.out.empty()) fail("--out is empty. Name a folder for the model.");
  const SavedModel model = load_named(options.model, observer.log);
  if (model.traced)
    fail("{} is a saved model, which transformers cannot load. Export it from the program that saved it.",
         options.model);
  if (!model.vocabulary || !models::find_family(model.spec.kind).hugging_face) {
    fail(
        "{} is no gpt or llama, which are what transformers gets. Its model.safetensors holds the weights by "
        "name.",
        options.model);
  }
  const models::LanguageModel whole{model.spec, model.network, *model.vocabulary};
  options.adapter ? models::save_adapter(options.out, whole, model.base.string())
                  : models::save_pretrained(options.out, whole);
  observer.log(fmt::format("Wrote {}, for {} and AutoTokenizer.", options.out.string(),
                           options.adapter ? "PeftModel" : "AutoModelForCausalLM"));
  return options.out;
}

}  // namespace shoal::tasks
