#include "step/options.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/fail.h"
#include "base/log.h"
#include "base/text.h"
#include "runtime/backend.h"
#include "shoal/lora.h"
#include "shoal/processes.h"

namespace shoal {
namespace detail {
namespace {

void check_at_least(std::int64_t least, std::string_view name, std::int64_t value) {
  if (value < least) fail("{} is {}. Use {} or more.", name, value, least);
}

void check_strategy(const TrainerOptions& options) {
  const Mesh& mesh = options.mesh;
  if (mesh.data < 0 || mesh.tensor < 1 || mesh.pipe < 1)
    fail("the mesh has data={}, tensor={} and pipe={}. Use 1 or more for each.", mesh.data, mesh.tensor,
         mesh.pipe);
  if (mesh.splits_state() && (options.strategy != TrainingStrategy::sync ||
                              options.compress.kind() != GradientCompression::Kind::none))
    fail(
        "a mesh that splits the model trains only with the strategy sync, and without compression. Leave out "
        "one or the other.");
  const ParameterServerOptions& servers = options.servers;
  if (servers.replicas != 1 && servers.replicas != 2)
    fail("the number of replicas is {}. Use 1 or 2.", servers.replicas);
  const LocalOptions& local = options.local;
  if (!std::isfinite(local.outer_learning_rate) || local.outer_learning_rate <= 0)
    fail("the outer learning rate is {}. Use a positive number, such as 0.7.", local.outer_learning_rate);
  if (!(local.outer_momentum >= 0 && local.outer_momentum < 1))
    fail("the outer momentum is {}. Use a number from 0 to below 1, such as 0.9.", local.outer_momentum);
}

}  // namespace

TrainerOptions complete(TrainerOptions options, std::int64_t examples) {
  for (const auto& row : trainer_settings().rows()) {
    if (const Setting value = row.get(options); value != row.get({})) row.check_range(value);
  }
  check_strategy(options);
  if (options.resume && options.out.empty()) fail("resume is set, but out is empty. Name the run's folder.");
  if (options.overwrite) options.resume = false;
  for (const auto& [key, value] : options.metadata) {
    if (key.starts_with("shoal."))
      fail("the metadata key \"{}\" is reserved. Start it with something else.", key);
  }
  options.devices = alike_devices("Trainer", options.devices);
  if (Mesh& mesh = options.mesh; mesh.data == 0 && mesh.splits_state())
    mesh.data =
        std::max(1, process_count() * static_cast<int>(options.devices.size()) / mesh.tensor / mesh.pipe);
  options.log = log_or_default(std::move(options.log));
  std::ranges::sort(options.frozen);
  if (options.monitor == "loss") options.monitor.clear();
  if (options.patience > 0 && options.eval_every == 0)
    options.eval_every = (examples - 1) / options.batch + 1;
  return options;
}

LossSetting training_setting(const TrainingInputs& inputs, const TrainerOptions& options) {
  const FlatModel& model = inputs.model;
  Mask frozen;
  for (const std::string& path : model.paths)
    frozen.push_back(options.adapters_only && !nn::is_lora_path(path));
  for (const std::string& prefix : options.frozen) {
    bool is_found = false;
    for (std::size_t i = 0; i < frozen.size(); ++i) {
      if (model.paths[i] == prefix || model.paths[i].starts_with(prefix + '.')) frozen[i] = is_found = true;
    }
    if (!is_found) {
      fail("there is no \"{}\" to freeze. Use one of these paths, or its start up to a dot: {}.", prefix,
           join(model.paths, std::identity()));
    }
  }
  return {.trains = true,
          .batch = std::min(options.batch, inputs.objective.source.size),
          .paths = model.paths,
          .frozen = frozen,
          .remat = options.remat,
          .stages = options.mesh.pipe};
}

}  // namespace detail

std::int64_t total_steps(const TrainerOptions& options, std::int64_t examples) {
  detail::check_at_least(1, "the number of examples", examples);
  detail::check_at_least(1, "batch", options.batch);
  detail::check_at_least(0, "steps", options.steps);
  detail::check_at_least(0, "epochs", options.epochs);
  if (options.steps > 0 && options.epochs > 0)
    detail::fail("both steps and epochs are set. Set one of them.");
  const std::int64_t rounds = options.steps > 0 ? options.steps : std::max<std::int64_t>(1, options.epochs);
  const std::int64_t per_round = options.steps > 0 ? 1 : (examples - 1) / options.batch + 1;
  if (rounds > detail::kMaxSteps / per_round) {
    detail::fail("the run would take more than {} steps. Ask for fewer.", detail::kMaxSteps);
  }
  return rounds * per_round;
}

}  // namespace shoal
