#include <algorithm>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <optional>
#include <utility>

#include <fmt/format.h>
#include <unistd.h>

#include "built_in.h"
#include "commands.h"
#include "data_kind.h"
#include "output.h"
#include "profile.h"
#include "training.h"

namespace shoal::cli {
namespace {

namespace fs = std::filesystem;

bool has_stepped(const fs::path& run) {
  std::error_code missing;
  return fs::file_size(run / "metrics.jsonl", missing) > 0 && !missing;
}

/// The model that --init names. A resumed run has taken its weights already, and needs that folder no more.
std::optional<BuiltIn> load_origin(const TrainArguments& arguments, const std::string& init) {
  if (init.empty()) return std::nullopt;
  if (!arguments.resume || !has_stepped(arguments.out)) return BuiltIn::load(init);
  const std::string began_from = Choices({.out = arguments.out, .resume = true}).text("init");
  if (began_from.empty() ||
      fs::weakly_canonical(fs::absolute(began_from)) != fs::weakly_canonical(fs::absolute(init))) {
    refuse("cannot resume {}: it did not start from --init {}. Leave that out, or train in another folder.",
           arguments.out, init);
  }
  try {
    return BuiltIn::load(arguments.out, [](const std::string& /*line*/) {});
  } catch (const InvalidArgument&) {
    // The trainer says what is wrong with the checkpoints.
    return BuiltIn::load(init);
  }
}

/// A config file may hold every setting, but a flag that does nothing is a mistake.
void check_optimizer_flags(const TrainArguments& arguments, const std::string& optimizer) {
  const bool adam = optimizer.starts_with("adam");
  for (const auto& [flag, used] : {std::pair{"weight-decay", optimizer == "adamw"},
                                   {"decay-matrices-only", optimizer == "adamw"},
                                   {"beta1", adam || optimizer == "momentum" || optimizer == "nesterov"},
                                   {"beta2", adam}}) {
    if (!used && arguments.settings.contains(flag))
      refuse("--{} has no effect on the optimizer {}. Leave it out, or pass --optimizer adamw.", flag,
             optimizer);
  }
}

void check_strategy_flags(const TrainArguments& arguments, const std::string& strategy) {
  const char* const on_servers = strategy == "ps-sync" ? "ps-sync" : "ps-async";
  for (const auto& [flag, needed] : {std::pair<const char*, const char*>{"local-steps", "local"},
                                     {"outer-lr", "local"},
                                     {"outer-momentum", "local"},
                                     {"max-staleness", "ps-async"},
                                     {"backups", "ps-sync"},
                                     {"replicas", on_servers},
                                     {"snapshot-every", on_servers}}) {
    if (strategy != needed && arguments.settings.contains(flag))
      refuse("--{} has no effect on the strategy {}. Leave it out, or pass --strategy {}.", flag, strategy,
             needed);
  }
}

/// One worker speaks for the job.
bool speaks() { return process_index() == 0; }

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

/// A resumed run keeps its mesh unless other devices are asked for. The trainer knows its shards, and chooses
/// anew for another mesh.
void leave_saved_layout(const TrainArguments& arguments, std::int64_t devices, TrainSettings& settings) {
  if (!arguments.config.empty()) return;
  if (!arguments.settings.contains("shards") && has_stepped(arguments.out)) settings.shards = 0;
  if (arguments.settings.contains("mesh") || devices_of_mesh(settings.mesh) == devices) return;
  settings.mesh.clear();
}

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

std::string describe(const Evaluation& validation) {
  if (!validation.metrics.contains("accuracy")) return fmt::format("loss {:.4f}", validation.loss);
  return fmt::format("loss {:.4f}, accuracy {:.2f}%", validation.loss,
                     100 * validation.metrics.at("accuracy"));
}

void announce(Progress& progress, const TrainSettings& settings, const std::string& data,
              const models::Spec& spec, const NetworkTrainer& trainer, const std::vector<Device>& devices) {
  progress.log(fmt::format("Data: {}", data));
  progress.log(fmt::format("Model: {} with {}.", settings.model,
                           count_of(models::parameter_count(spec), "parameter")));
  progress.log(fmt::format(
      "Training {} in batches of {}, cut into {}, on {}{} of {}.", count_of(trainer.total_steps(), "step"),
      settings.recipe.batch, count_of(trainer.shards(), "shard"),
      process_count() > 1 ? fmt::format("{} workers, this one with ", process_count()) : "",
      count_of(std::ssize(devices), "device"), count_of(devices.front().threads(), "thread")));
  if (trainer.remat() && !settings.remat)
    progress.log("To fit the memory, each block is computed again in the backward pass.");
  if (splits_state(settings)) {
    progress.log(fmt::format("Mesh: {}{}.", settings.mesh.empty() ? "all devices as replicas" : settings.mesh,
                             settings.zero == "none" ? "" : ", with zero " + settings.zero));
  } else if (settings.strategy == "sync" && trainer.shards() < process_count()) {
    progress.log(fmt::format(
        "warning: with fewer shards than workers, some have nothing to compute. Pass --shards {}.",
        process_count()));
  } else if (settings.shards == 0 && !settings.strategy.starts_with("ps-")) {
    progress.log(fmt::format("For the same bits on other devices, pass --shards {}.", trainer.shards()));
  }
}

}  // namespace

int train(const TrainArguments& arguments, const Hardware& hardware) {
  if (arguments.out.empty()) refuse("--out is empty. Name a folder for the run.");
  // Ctrl-C also ends a `tee` that reads the log, and the checkpoint must still be written.
  std::signal(SIGPIPE, SIG_IGN);
  hardware.join();
  const Choices choices(arguments);
  const std::vector<Device> devices = hardware.start(devices_of_mesh(choices.text("mesh")));
  std::optional<BuiltIn> origin = load_origin(arguments, choices.text("init"));
  TrainSettings settings = resolve(choices, origin);
  check_optimizer_flags(arguments, settings.recipe.optimizer);
  check_strategy_flags(arguments, settings.strategy);
  if (arguments.resume) leave_saved_layout(arguments, std::ssize(devices) * process_count(), settings);
  BuiltIn model{settings.spec, origin ? origin->vocabulary : std::nullopt};
  if (origin) model.of_data = origin->of_data;
  // A trained gpt keeps all its positions, and may learn from shorter sequences.
  if (origin && model.spec.kind == "gpt" && model.spec.context < origin->spec.context)
    model.window = std::exchange(model.spec.context, origin->spec.context);
  const DataKind& kind = kind_to_train(settings, model);
  const TrainingData data = kind.read_training(settings, choices, model);
  initialize(model, settings, origin);
  origin.reset();

  const StopSignals signals;
  Progress progress;
  NetworkTrainer trainer = make_trainer(model, settings, data.training,
                                        {.devices = devices,
                                         .out = arguments.out,
                                         .resume = arguments.resume,
                                         .log = [&](const std::string& line) { progress.log(line); },
                                         .wait = {hardware.wait().timeout, signals.token()}});
  model.network = {};
  if (speaks()) announce(progress, settings, data.description, model.spec, trainer, devices);
  progress.start(trainer.steps_done(), trainer.total_steps());
  std::optional<Profiler> profiler;
  trainer.on_step([&](const StepReport& report) {
    if (!speaks()) return;
    // The first step compiles and touches its memory for the first time.
    if (arguments.profile && !profiler) profiler.emplace();
    // Early stopping validates often; metrics.jsonl has those figures.
    if (report.validation && settings.patience == 0)
      progress.log(fmt::format("step {}: validation {}", report.step, describe(*report.validation)));
    progress.update(report.step, report.loss);
  });

  try {
    const TrainingSummary summary = trainer.fit(data.validation);
    if (!speaks()) return 0;
    const Evaluation& validation = summary.validation.value();
    if (summary.best_step) {
      progress.log(fmt::format("{} after step {}. The weights of step {} validated best, and are kept.",
                               summary.steps < trainer.total_steps() ? "Stopped early" : "Finished",
                               summary.steps, *summary.best_step));
    }
    if (summary.servers && summary.servers->late_gradients > 0) {
      progress.log(fmt::format("{} came too late. Their examples were trained on afterwards.",
                               count_of(summary.servers->late_gradients, "gradient")));
    }
    progress.log(fmt::format("Saved {}. On held-out data: {}.", arguments.out, describe(validation)));
    if (hardware.device_memory.bytes > 0) {
      const auto peak = [](const Device& device) { return device.memory().peak; };
      progress.log(fmt::format("The fullest device held {} of its {}.",
                               rounded_size(peak(std::ranges::max(devices, {}, peak))),
                               rounded_size(hardware.device_memory.bytes)));
    }
    if (profiler) report_profile(*profiler, fs::path(arguments.out) / "trace.json");
    model.network = trainer.model();
    Figures figures{{"steps", std::to_string(summary.steps)}};
    const EvaluationOptions scoring =
        scoring_options(model, devices, {hardware.wait().timeout, signals.token()});
    // What a kind adds takes the whole model on one device.
    const bool may_not_fit = hardware.device_memory.bytes > 0;
    for (const auto& [name, value] : may_not_fit
                                         ? kind.DataKind::scores(model, data.validation, validation, scoring)
                                         : kind.scores(model, data.validation, validation, scoring))
      figures.emplace_back("val_" + name, value);
    print_figures(figures, /*json=*/false);
    return 0;
  } catch (const Cancelled& stop) {
    progress.log(fmt::format("{} To go on, run the same command with --resume.", stop.what()));
    if (profiler) report_profile(*profiler, fs::path(arguments.out) / "trace.json");
    return signals.received();
  }
}

}  // namespace shoal::cli
