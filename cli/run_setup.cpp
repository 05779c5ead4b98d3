#include "run_setup.h"

#include <algorithm>
#include <fstream>
#include <tuple>
#include <utility>

#include <fmt/format.h>
#include <unistd.h>

#include "shoal/folds.h"
#include "training.h"

namespace shoal::cli {
namespace {

/// The machine's memory, or the container's share of it.
double memory_limit() {
  const double physical =
      static_cast<double>(::sysconf(_SC_PHYS_PAGES)) * static_cast<double>(::sysconf(_SC_PAGESIZE));
  double quota = 0;
  return std::ifstream("/sys/fs/cgroup/memory.max") >> quota ? std::min(physical, quota) : physical;
}

/// The system grants memory that it does not have, and then kills the process without a word.
void check_memory(const models::Spec& spec, const TrainSettings& settings) {
  const std::string& optimizer = settings.recipe.optimizer;
  constexpr double kGibibyte = 1 << 30;
  // The weights, one gradient and the optimizer's state. Activations come on top.
  const int copies = optimizer == "sgd" ? 2 : optimizer.starts_with("adam") ? 4 : 3;
  const std::int64_t parameters = models::parameter_count(spec);
  const int sharers = splits_state(settings) || settings.mesh == "auto" ? process_count() : 1;
  const double needed = static_cast<double>(parameters) * copies * sizeof(float) / sharers;
  const double present = memory_limit();
  if (present > 0 && needed > present) {
    throw OutOfMemory(
        fmt::format("out of memory: training {} needs at least {:.1f} GiB, and this machine has {:.1f} "
                    "GiB. Choose smaller sizes, or see `shoal plan`.",
                    count_of(parameters, "parameter"), needed / kGibibyte, present / kGibibyte));
  }
}

void initialize(BuiltIn& model, const TrainSettings& settings, const std::optional<BuiltIn>& origin) {
  check_memory(model.spec, settings);
  model.initialize(settings.seed);
  if (!origin) return;
  BuiltIn expected{origin->spec, origin->vocabulary, {}, model.of_data};
  expected.spec.dropout = model.spec.dropout;
  // An lstm's weights do not depend on the length of its sequences.
  if (model.spec.kind == "lstm") expected.spec.context = model.spec.context;
  const Metadata sizes = model.metadata();
  for (const auto& [key, value] : expected.metadata()) {
    if (sizes.at(key) == value) continue;
    refuse("--init {} has {} {}, but this run has {}. Leave the sizes out: they come with the weights.",
           settings.init, key, value, sizes.at(key));
  }
  model.network = tree_unflatten(model.network, tree_leaves(origin->network));
}

void validate_on_fold(const DataSettings& input, TrainingData& data) {
  if (!input.validation_data.empty()) refuse("--val-data and --fold both choose what validates. Keep one.");
  const std::size_t slash = input.fold.find('/');
  if (slash == std::string::npos)
    refuse("--fold is \"{}\". Write it as 1/5 for the first of five.", input.fold);
  data::Fold fold{.overlap = data.overlap};
  parse({input.fold.substr(0, slash), "--fold", 1}, fold.index);
  parse({input.fold.substr(slash + 1), "--fold", 2}, fold.count);
  --fold.index;
  std::tie(data.training, data.validation) = data::split(data.training, fold);
  data.description +=
      fmt::format("\n  Those stay unseen: fold {} of the training data validates instead, with {}.",
                  input.fold, count_of(data.validation.size, "example"));
}

}  // namespace

TrainSettings resolve(const Choices& choices, const std::optional<BuiltIn>& origin) {
  const std::string name = choices.text("model");
  if (name.empty()) refuse("MODEL is missing. Choose from {}.", fmt::join(models::preset_names(), ", "));
  const models::Preset preset = models::preset(name);
  TrainSettings defaults;
  defaults.spec = origin ? origin->spec : preset.spec;
  defaults.recipe = preset.recipe;
  if (origin) defaults.recipe.learning_rate = preset.fine_tuning_rate;
  if (defaults.spec.kind != preset.spec.kind) {
    refuse("--init {} holds a {} model, not a {} one. Train that kind, or name another run.",
           choices.text("init"), defaults.spec.kind, preset.spec.kind);
  }
  TrainSettings settings = choices.over(defaults);
  if (settings.data.empty()) {
    refuse("--data is missing. Pass {}.",
           settings.spec.reads_text() ? "a UTF-8 text file" : "a table, a folder of images or an .npz file");
  }
  return settings;
}

PreparedRun read_run(TrainSettings& settings, const Choices& choices, const std::optional<BuiltIn>& origin) {
  BuiltIn model{settings.spec, origin ? origin->vocabulary : std::nullopt};
  if (origin) model.of_data = origin->of_data;
  // A trained gpt keeps all its positions, and may learn from shorter sequences.
  if (origin && model.spec.kind == "gpt" && model.spec.context < origin->spec.context)
    model.window = std::exchange(model.spec.context, origin->spec.context);
  TrainingData data = kind_to_train(settings, model).read_training(settings, choices, model);
  if (!settings.input.fold.empty()) validate_on_fold(settings.input, data);
  return {std::move(model), std::move(data)};
}

PreparedRun prepare_run(TrainSettings& settings, const Choices& choices,
                        const std::optional<BuiltIn>& origin) {
  PreparedRun run = read_run(settings, choices, origin);
  initialize(run.model, settings, origin);
  return run;
}

std::string describe(const Evaluation& validation) {
  if (!validation.metrics.contains("accuracy")) return fmt::format("loss {:.4f}", validation.loss);
  return fmt::format("loss {:.4f}, accuracy {:.2f}%", validation.loss,
                     100 * validation.metrics.at("accuracy"));
}

}  // namespace shoal::cli
