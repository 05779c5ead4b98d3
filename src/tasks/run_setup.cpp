#include "tasks/run_setup.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include <fmt/format.h>

#include "shoal/detail/usable_memory.h"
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

/// The system grants memory that it does not have, and then kills the process without a word.
void check_memory(const models::Spec& spec, const RunSettings& settings) {
  const std::string optimizer = settings.recipe.optimizer.name();
  constexpr double kGibibyte = 1 << 30;
  // The weights, one gradient and the optimizer's state. Activations come on top.
  const int copies = optimizer == "sgd" ? 2 : optimizer.starts_with("adam") ? 4 : 3;
  const std::int64_t parameters = models::parameter_count(spec);
  const int sharers = settings.trainer.mesh.splits_state() || settings.plans_mesh ? process_count() : 1;
  const double needed = static_cast<double>(parameters) * copies * sizeof(float) / sharers;
  const auto present = static_cast<double>(detail::usable_memory());
  if (present > 0 && needed > present) {
    throw OutOfMemory(
        fmt::format("out of memory: training {} needs at least {:.1f} GiB, and this machine has {:.1f} "
                    "GiB. Choose smaller sizes, or see `shoal plan`.",
                    count_of(parameters, "parameter"), needed / kGibibyte, present / kGibibyte));
  }
}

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
  for (const std::string& kind : kinds) {
    bool* chosen = kind == "crop"                        ? &augmentation.crop
                   : kind == "flip"                      ? &augmentation.flip
                   : kind == "colour" || kind == "color" ? &augmentation.colour
                                                         : nullptr;
    if (chosen == nullptr) fail("--augment has \"{}\". Choose from: crop flip colour", kind);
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

}  // namespace

RunSettings resolve(const Choices& choices, const std::optional<Origin>& origin) {
  const std::string name = choices.text("model");
  if (name.empty()) fail("MODEL is missing. Choose from {}.", fmt::join(models::preset_names(), ", "));
  const models::Preset preset = models::preset(name);
  if (origin && origin->traced)
    fail(
        "--init {} is a saved model, which has only its forward pass. Train it in the program that saved it.",
        choices.text("init"));
  RunSettings defaults = RunSettings::of(preset);
  if (origin) defaults.spec = origin->spec;
  if (origin) defaults.recipe.learning_rate = preset.fine_tuning_rate;
  if (defaults.spec.kind != preset.spec.kind) {
    fail("--init {} holds a {} model, not a {} one. Train that kind, or name another run.",
         choices.text("init"), defaults.spec.kind, preset.spec.kind);
  }
  RunSettings settings = choices.over(defaults);
  if (settings.data.empty()) {
    fail("--data is missing. Pass {}.",
         settings.spec.reads_text() ? "a text file" : "a table, a folder of images or an .npz file");
  }
  return settings;
}

PreparedRun read_run(RunSettings& settings, const Choices& choices, const std::optional<Origin>& origin,
                     const EarlierRuns& earlier) {
  settings.earlier = earlier.metadata_for(settings);
  const data::Augmentation augmentation = augmentation_of(settings.augment);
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
  data.training = data::augment(data.training, augmentation);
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

void initialize(PreparedRun& run, const RunSettings& settings, const std::optional<Origin>& origin) {
  check_validates(run.data);
  SavedModel& model = run.model;
  check_memory(model.spec, settings);
  model.initialize(settings.trainer.seed);
  if (!origin) return;
  SavedModel expected{origin->spec, origin->vocabulary, {}, model.data_notes};
  expected.spec.dropout = model.spec.dropout;
  // A model of characters gains the token that ends a completion.
  if (origin->vocabulary && !origin->vocabulary->end_of_text() && model.vocabulary.value().end_of_text()) {
    expected.vocabulary = model.vocabulary;
    expected.spec.outputs = model.spec.outputs;
  }
  // Only the weights of positions depend on the length of the sequences.
  if (!models::find_family(model.spec.kind).has_positions) expected.spec.context = model.spec.context;
  const Metadata sizes = model.metadata();
  for (const auto& [key, value] : expected.metadata()) {
    if (sizes.at(key) == value) continue;
    fail("--init {} has {} {}, but this run has {}. Leave the sizes out: they come with the weights.",
         settings.init, key, value, sizes.at(key));
  }
  const auto take_over = [](const Array& fresh, const Array& trained) {
    return fresh.shape() == trained.shape()
               ? trained
               : dynamic_update_slice(fresh, trained, Arrays(fresh.ndim(), Array(0)));
  };
  model.network = tree_unflatten(
      model.network, tree_map(take_over, tree_leaves(model.network), tree_leaves(origin->network)));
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
