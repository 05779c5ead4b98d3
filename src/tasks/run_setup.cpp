#include "tasks/run_setup.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <tuple>
#include <utility>

#include <fmt/format.h>

#include "shoal/folds.h"
#include "shoal/model_family.h"
#include "shoal/report.h"
#include "tasks/holdout.h"
#include "tasks/recipe.h"
#include "tasks/training.h"

namespace shoal::tasks {
namespace {

namespace fs = std::filesystem;

constexpr const char* kHistoryFile = "examples.digests";

void validate_on_fold(const ReadingSettings& input, TrainingData& data) {
  if (!input.validation_data.empty()) fail("--val-data and --fold both choose what validates. Keep one.");
  const std::size_t slash = input.fold.find('/');
  if (slash == std::string::npos)
    fail("--fold is \"{}\". Write it as 1/5 for the first of five.", input.fold);
  data::Fold fold{.overlap = data.overlap};
  parse_setting({input.fold.substr(0, slash), "--fold", 1}, fold.index);
  parse_setting({input.fold.substr(slash + 1), "--fold", 2}, fold.count);
  --fold.index;
  std::tie(data.training, data.validation) = data::split(data.training, fold);
  data.description +=
      fmt::format("\n  Those stay unseen: fold {} of the training data validates instead, with {}.",
                  input.fold, count_of(data.validation.size, "example"));
}

data::Augmentation augmentation_of(const std::vector<std::string>& kinds) {
  data::Augmentation augmentation;
  if (kinds == std::vector<std::string>{"none"}) return augmentation;
  for (const std::string& kind : kinds) {
    bool* chosen = kind == "crop"                        ? &augmentation.crop
                   : kind == "flip"                      ? &augmentation.flip
                   : kind == "colour" || kind == "color" ? &augmentation.colour
                                                         : nullptr;
    if (chosen == nullptr) fail("--augment has \"{}\". Choose from: crop flip colour, or none alone", kind);
    *chosen = true;
  }
  return augmentation;
}

/// A model without weights, which has the sizes and the preparation of `origin` if there is one.
SavedModel model_for(const RunSettings& settings, const std::optional<Origin>& origin) {
  SavedModel model{settings.spec, origin ? origin->vocabulary : std::nullopt};
  if (origin) model.data_notes = origin->data_notes;
  // A trained model keeps all its positions, and may learn from shorter sequences.
  if (origin && models::find_family(model.spec.kind).has_positions &&
      model.spec.context < origin->spec.context)
    model.window = std::exchange(model.spec.context, origin->spec.context);
  return model;
}

/// For weights that come without their history. It is known only if the data of `settings` is theirs, as the
/// fingerprint of their holdout shows, or else the path in their run's settings.
std::optional<data::TrainingHistory> rebuild_history(RunSettings settings, const Origin& origin,
                                                     const fs::path& folder) {
  const std::optional<SavedHoldout> saved = saved_holdout(origin);
  if (has_pipe(settings.data) || (!saved && !names_same_data(folder, settings.data))) return std::nullopt;
  ReadingSettings& input = settings.reading;
  input.validation_data = {};
  input.validation_share.reset();
  input.validation_seed.reset();
  SavedModel model = model_for(settings, origin);
  TrainingData parts;
  try {
    parts = kind_to_train(settings, model).read_training(settings, model);
  } catch (const InvalidArgument&) {
    // Data that cannot be divided as theirs was is other data.
    return std::nullopt;
  }
  if (saved && saved->fingerprint != parts.validation.fingerprint) return std::nullopt;
  data::TrainingHistory history;
  // The weights held nothing out of data that has no such part of its own, so they had --val-data.
  if (!saved && saved_holdout(model)) history.add_run(std::exchange(parts.validation, {}), {}, parts.overlap);
  history.add_run(parts.training, parts.validation, parts.overlap);
  return history;
}

/// From the data that the run in `folder` names, if that is still there.
std::optional<data::TrainingHistory> rebuild_from_own_data(const Origin& origin, const fs::path& folder) {
  const fs::path config = folder / "config.toml";
  std::error_code ignored;
  if (!fs::exists(config, ignored)) return std::nullopt;
  RunSettings own;
  own.spec = origin.spec;
  try {
    own = Choices(read_settings(config), config).over(own);
  } catch (const InvalidArgument&) {
    // Weights may have been copied beside another program's config.toml.
    return std::nullopt;
  }
  if (own.data.empty() || !fs::exists(own.data.entries.front(), ignored)) return std::nullopt;
  return rebuild_history(own, origin, folder);
}

data::TrainingHistory history_of(const Origin& origin, const RunSettings& settings) {
  const fs::path folder =
      origin.path.filename() == "model.safetensors" ? origin.path.parent_path() : origin.path;
  if (std::error_code ignored; !fs::exists(folder / kHistoryFile, ignored)) {
    if (origin.is_resumed) return {};
    std::optional<data::TrainingHistory> rebuilt = rebuild_from_own_data(origin, folder);
    if (!rebuilt) rebuilt = rebuild_history(settings, origin, folder);
    return std::move(rebuilt).value_or(data::TrainingHistory());
  }
  data::TrainingHistory history = data::TrainingHistory::open(folder / kHistoryFile);
  if (origin.is_resumed) history.drop_last_run();
  return history;
}

/// `held_out` is what `shoal eval` scores of this data. It is what validates, unless a fold does.
void leave_out_trained_examples(PreparedRun& run, const Origin& origin, const Source& held_out) {
  TrainingData& data = run.data;
  // The note travels with the checkpoints, so it reaches hosts that lack the history.
  if (!origin.is_resumed || !noted_unscored(origin, data.validation)) {
    const auto note = [&](const Source& part) {
      note_unscored(run.model, part, run.history.trained_on(part, data.overlap));
    };
    run.model.data_notes.erase(kUnscoredKey);
    if (saved_holdout(run.model) && held_out.fingerprint != data.validation.fingerprint) note(held_out);
    note(data.validation);
  }
  const std::int64_t all = data.validation.size;
  data.validation = scored_part(run.model, data.validation);
  data.unscored = all - data.validation.size;
  if (data.unscored == 0) return;
  data.description += fmt::format(
      "\n  The starting weights were trained on {} of the {} that would validate, so only "
      "the others are scored.",
      data.unscored, count_of(all, "example"));
}

/// The preset of the model's family whose size is nearest to its own, which has the right rate for it.
std::string preset_for(const models::Spec& spec) {
  const auto size_of = [](const models::Spec& own) {
    return std::log1p(static_cast<double>(own.width * own.width * std::max<std::int64_t>(own.layers, 1) +
                                          std::reduce(own.hidden.begin(), own.hidden.end())));
  };
  const auto distance = [&](const auto& preset) {
    const Settings& options = preset.second.spec.options;
    return std::pair{std::abs(size_of(preset.second.spec) - size_of(spec)),
                     !std::ranges::includes(spec.options, options)};
  };
  const auto& presets = models::find_family(spec.kind).presets;
  return presets.empty() ? spec.kind : std::ranges::min(presets, {}, distance).first;
}

void check_lora(const RunSettings& settings, const Choices& choices) {
  if (settings.spec.lora.rank == 0) {
    for (const char* name : {"lora-alpha", "lora-layers", "base"}) {
      if (!choices.text(name).empty()) fail("--{} is for LoRA. Leave it out, or pass --lora 8.", name);
    }
    return;
  }
  if (settings.init.empty()) fail("--lora adapts trained weights. Name them with --init, or leave it out.");
  if (!settings.trainer.frozen.empty())
    fail("--lora freezes all but its adapters. Leave out --frozen, and choose with --lora-layers.");
}

}  // namespace

RunSettings resolve(const Choices& choices, const std::optional<Origin>& origin) {
  // Adapters learn at about ten times the rate of whole weights, whatever the model's size.
  constexpr double kLoraRate = 1e-3;
  if (origin && origin->traced)
    fail(
        "--init {} is a saved model, which has only its forward pass. Train it in the program that saved it.",
        choices.text("init"));
  const std::string name =
      choices.text("model").empty() && origin ? preset_for(origin->spec) : choices.text("model");
  if (name.empty())
    fail("MODEL is missing. Choose from {}, or pass --init.", fmt::join(models::preset_names(), ", "));
  const models::Preset preset = models::preset(name);
  RunSettings defaults = RunSettings::of(preset);
  defaults.model = name;
  if (origin) {
    defaults.spec = origin->spec;
    const bool adapts = origin->spec.lora.rank > 0 || !choices.text("lora").empty();
    defaults.recipe.learning_rate = adapts ? kLoraRate : preset.fine_tuning_rate;
    if (const std::int64_t window = models::find_family(origin->spec.kind).usual_window; window > 0)
      defaults.spec.context = std::min(window, origin->spec.context);
  }
  if (defaults.spec.kind != preset.spec.kind) {
    fail("--init {} holds a {} model, not a {} one. Train that kind, or name another run.",
         choices.text("init"), defaults.spec.kind, preset.spec.kind);
  }
  RunSettings settings = choices.over(defaults);
  check_lora(settings, choices);
  if (origin && settings.spec.lora.rank > 0)
    settings.base = (origin->base.empty() ? origin->path : origin->base).string();
  if (settings.data.empty()) {
    fail("--data is missing. Pass {}.",
         settings.spec.reads_text() ? "a text file" : "a table, a folder of images or an .npz file");
  }
  return settings;
}

PreparedRun read_run(RunSettings& settings, const Choices& choices, const std::optional<Origin>& origin,
                     const EarlierRuns& earlier) {
  settings.earlier = earlier.metadata_for(settings);
  // A mistake shows before the data is read.
  augmentation_of(settings.augment);
  PreparedRun run{model_for(settings, origin), {}, {}};
  TrainingData& data = run.data;
  data = kind_to_train(settings, run.model).read_training(settings, run.model);
  data.fingerprint = data.training.fingerprint + ' ' + data.validation.fingerprint;
  fit_recipe(settings, choices, run.model, data);
  const Source held_out = data.validation;
  if (!settings.reading.fold.empty()) validate_on_fold(settings.reading, data);
  settings.recipe.warmup_steps =
      models::warmup_steps(settings.recipe, total_steps(settings.trainer, data.training.size));
  if (origin) {
    run.history = history_of(*origin, settings);
    leave_out_trained_examples(run, *origin, held_out);
  }
  run.history.add_run(data.training, data.validation, data.overlap);
  data.training = data::augment(data.training, augmentation_of(settings.augment));
  return run;
}

void check_validates(const TrainingData& data) {
  if (data.validation.size > 0) return;
  fail(
      "the starting weights were trained on all {} that would validate. Pass other examples as --val-data, "
      "or "
      "validate on those that the weights held out, with no --fold, --val-seed or --val-share.",
      count_of(data.unscored, "example"));
}

void check_run_outputs(const fs::path& folder) {
  check_output(folder / kHistoryFile, data::TrainingHistory::kFileKind);
  report::check_fit_file(folder);
}

void save_history(const PreparedRun& run, const fs::path& folder, std::int64_t steps_done) {
  if (std::error_code ignored; steps_done == 0 || !fs::exists(folder / kHistoryFile, ignored))
    run.history.save(folder / kHistoryFile);
}

std::string describe(const Evaluation& validation) {
  if (!validation.metrics.contains("accuracy")) return fmt::format("loss {:.4f}", validation.loss);
  return fmt::format("loss {:.4f}, accuracy {:.2f}%", validation.loss,
                     100 * validation.metrics.at("accuracy"));
}

}  // namespace shoal::tasks
