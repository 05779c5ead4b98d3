#include "tasks/training.h"

#include <algorithm>
#include <utility>

#include <fmt/format.h>

#include "base/numeric.h"
#include "shoal/deferred.h"
#include "shoal/model_family.h"
#include "shoal/precision.h"
#include "shoal/processes.h"

namespace shoal::tasks {
namespace {

/// Of one thread. Measured rates would let the workers of a job choose different meshes.
constexpr double kTypicalFlops = 8e10, kTypicalMemoryBytes = 1e10;

auto loss_for(const RunSettings& settings) {
  return [rounds = settings.dtype == Precision::bf16](models::Network& network, const data::Examples& batch,
                                                      nn::Pass& pass) {
    // Validation stays f32, so that it agrees with `shoal eval`.
    if (!rounds || !pass.is_training()) return loss_of(network, batch, pass);
    // A model's state leaves the transform as its result.
    const bool has_state = network.architecture().has_state();
    auto [loss, after] = mixed_precision([&] {
      models::Network copy = network;
      nn::Loss own = loss_of(copy, batch, pass);
      return std::pair{std::move(own), has_state ? std::optional(std::move(copy)) : std::nullopt};
    })();
    if (after) network = *after;
    return loss;
  };
}

/// "blocks.0-2" stands for three paths, and the "model." that all begin with may be left out.
std::vector<std::string> frozen_paths(const std::vector<std::string>& list, std::int64_t layers) {
  std::vector<std::string> paths;
  for (const std::string& entry : list) {
    const std::string path = entry.starts_with("model.") ? entry : "model." + entry;
    const std::size_t dash = path.find('-');
    if (dash == std::string::npos) {
      paths.push_back(path);
      continue;
    }
    const std::size_t dot = path.rfind('.', dash) + 1;
    const std::size_t end = std::min(path.find('.', dash), path.size());
    std::int64_t first = 0;
    std::int64_t last = 0;
    parse_setting({path.substr(dot, dash - dot), "--frozen"}, first);
    parse_setting({path.substr(dash + 1, end - dash - 1), "--frozen"}, last);
    if (first > last || last >= layers)
      fail("--frozen: {} is no range of layers. Use numbers from 0 to {}, in order.", entry, layers - 1);
    for (; first <= last; ++first)
      paths.push_back(path.substr(0, dot) + std::to_string(first) + path.substr(end));
  }
  return paths;
}

TrainerOptions options_for(const SavedModel& model, const RunSettings& settings) {
  TrainerOptions options = settings.trainer;
  options.min_shard_examples = model.efficient_examples();
  options.frozen =
      frozen_paths(options.frozen, std::max(model.spec.layers, std::ssize(model.spec.hidden) + 1));
  options.adapters_only = model.spec.lora.rank > 0;
  // The gradient of adapters costs little to sum, so even a batch of short chats gets several shards.
  constexpr std::int64_t kShardsOfAdapters = 4;
  if (options.adapters_only)
    options.min_shard_examples =
        std::clamp<std::int64_t>(options.batch / kShardsOfAdapters, 1, options.min_shard_examples);
  options.mesh.splits = models::tensor_splits(model.spec);
  options.metadata = model.metadata();
  return options;
}

/// Only frozen weights stay in 16 bits.
models::Network network_to_train(const SavedModel& model, const TrainerOptions& options) {
  Arrays leaves = tree_leaves(model.network);
  const std::vector<std::string> paths = tree_paths(model.network);
  for (std::size_t i = 0; i < leaves.size() && !options.adapters_only; ++i) {
    const auto covers = [&](const std::string& part) { return (paths[i] + '.').starts_with(part + '.'); };
    if (detail::is_half(leaves[i].dtype()) && std::ranges::none_of(options.frozen, covers))
      leaves[i] = deferred_astype(leaves[i], DType::f32);
  }
  return tree_unflatten(model.network, std::move(leaves));
}

optim::Optimizer optimizer_for(const RunSettings& settings, const Source& source) {
  return models::make_optimizer(settings.recipe, total_steps(settings.trainer, source.size));
}

}  // namespace

Plan make_plan(const SavedModel& model, const RunSettings& settings, const Source& source,
               const shoal::PlanOptions& machines) {
  const TrainerOptions options = options_for(model, settings);
  return shoal::plan(network_to_train(model, options), loss_for(settings), optimizer_for(settings, source),
                     source, options, machines);
}

NetworkTrainer make_trainer(const SavedModel& model, RunSettings& settings, const Source& source) {
  if (std::exchange(settings.plans_mesh, false)) {
    const std::vector<Device>& devices = settings.trainer.devices;
    const DeviceMemory memory = devices.front().memory();
    const int threads = devices.front().threads();
    const shoal::PlanOptions machines{
        process_count() * static_cast<int>(devices.size()),
        process_count(),
        memory.limit > 0 ? std::max<std::int64_t>(memory.limit - memory.in_use, 1) : 0,
        {kTypicalFlops * threads, kTypicalMemoryBytes * threads}};
    // If none fits, the trainer says what would.
    settings.trainer.mesh = make_plan(model, settings, source, machines).layouts.front().mesh;
  }
  TrainerOptions options = options_for(model, settings);
  options.settings = to_settings(settings);
  return {network_to_train(model, options), loss_for(settings), optimizer_for(settings, source), source,
          options};
}

}  // namespace shoal::tasks
