#include "train/identity.h"

#include "base/fail.h"
#include "cluster/job.h"
#include "ops/storage.h"
#include "shoal/jit.h"
#include "shoal/lora.h"
#include "step/digest.h"

namespace shoal::detail {
namespace {

constexpr std::string_view kSampled = "sample ";

/// The settings that decide what a run computes.
Metadata identity_settings(const TrainerOptions& options) {
  const SettingsTable<TrainerOptions>& table = trainer_settings();
  Metadata identity;
  for (const auto& row : table.rows()) {
    if (row.role == SettingRole::identity && table.applies(row, options))
      identity[row.name] = shoal::to_string(row.get(options));
  }
  return identity;
}

/// Empty for a mesh of whole replicas, since the result does not depend on that.
std::string mesh_identity(const Mesh& mesh) {
  return mesh.splits_state() ? fmt::format("{} zero={}", mesh.sizes(), mesh.zero.name()) : "";
}

bool is_on_same_mesh(const Checkpoint& checkpoint, const TrainerOptions& options) {
  const auto saved = checkpoint.identity.find("mesh");
  return (saved == checkpoint.identity.end() ? "" : saved->second) == mesh_identity(options.mesh);
}

void check_same(const Metadata& saved, const Metadata& now, std::string_view owner,
                const TrainerOptions& options) {
  const auto value_in = [](const Metadata& entries, const std::string& key) {
    const auto found = entries.find(key);
    return found == entries.end() || found->second.empty() ? "none" : found->second;
  };
  for (const Metadata* entries : {&saved, &now}) {
    for (const auto& [key, ignored] : *entries) {
      if (value_in(saved, key) == value_in(now, key)) continue;
      fail(
          "cannot resume {}: its {}{} is {}, but this run's is {}. Resume with the same, or train in another "
          "folder, or start again with --overwrite (overwrite=True).",
          options.out.string(), owner, key, value_in(saved, key), value_in(now, key));
    }
  }
}

std::string digest_of_optimizer(const optim::Optimizer& optimizer, const FlatModel& model) {
  NamedArrays parameters;
  for (std::size_t i = 0; i < model.paths.size(); ++i) parameters[model.paths[i]] = model.leaves[i];
  return digest_of(shoal::graph_text(
      [&](const NamedArrays& traced) { return optimizer.update(traced, optimizer.init(traced), traced); },
      parameters));
}

}  // namespace

int saved_shards(const Checkpoint& checkpoint, const TrainerOptions& options) {
  return is_on_same_mesh(checkpoint, options) ? std::stoi(checkpoint.identity.at("shards")) : 0;
}

Settings settings_of(const TrainerOptions& options) {
  Settings settings = trainer_settings().recorded(options);
  settings.insert(options.settings.begin(), options.settings.end());
  return settings;
}

NamedArrays omitted_weights(const TrainerOptions& options, const TrainingInputs& inputs) {
  NamedArrays omitted;
  const FlatModel& model = inputs.model;
  for (std::size_t i = 0; options.adapters_only && i < model.paths.size(); ++i) {
    if (!nn::is_lora_path(model.paths[i])) omitted[model.paths[i]] = model.leaves[i];
  }
  return omitted;
}

Metadata identity_of(const TrainerOptions& options, const TrainingInputs& inputs) {
  const data::Source<Arrays>& source = inputs.objective.source;
  Metadata identity = identity_settings(options);
  identity["data"] = fmt::format("{} examples with fingerprint \"{}\"", source.size, source.fingerprint);
  if (options.mesh.splits_state()) identity["mesh"] = mesh_identity(options.mesh);
  if (options.adapters_only)
    identity["checksum of the frozen weights"] = checksum_of(omitted_weights(options, inputs));
  if (source.block > 0) identity["block"] = std::to_string(source.block);
  for (const auto& [path, value] : inputs.model.statics) identity["static." + path] = shoal::to_string(value);
  return identity;
}

Metadata job_identity_of(const TrainerOptions& options, const TrainingInputs& inputs) {
  if (Job::current() == nullptr) return {};
  constexpr std::size_t kLongestValue = 100;
  Metadata identity = identity_of(options, inputs);
  for (const auto& [key, value] : options.metadata)
    identity.emplace("the model's " + key, value.size() > kLongestValue ? digest_of(value) : value);
  for (const auto& [key, value] : settings_of(options)) {
    // Hosts may keep the same files in different places.
    if (!to_string(value).starts_with('/')) identity.emplace(key, to_string(value));
  }
  identity["the digest of the model's shapes"] = digest_of(to_string(types_of(inputs.model.leaves)));
  identity["the digest of the optimizer"] = digest_of_optimizer(inputs.optimizer, inputs.model);
  if (options.mesh.splits_state()) identity["the number of devices"] = std::to_string(options.devices.size());
  // The Trainer may choose these.
  identity.erase("shards");
  identity.erase("remat");
  return identity;
}

Objective with_fingerprint(Objective objective) {
  if (objective.source.fingerprint.empty())
    objective.source.fingerprint = std::string(kSampled) + digest_of(objective.source);
  return objective;
}

bool is_traced_differently(const Metadata& saved, const Metadata& now, const char* key) {
  return saved.contains(kTracedBy) && saved.at(kTracedBy) == now.at(kTracedBy) && saved.contains(key) &&
         saved.at(key) != now.at(key);
}

void check_resumable(const Checkpoint& checkpoint, const TrainerOptions& options, const Metadata& identity) {
  Metadata saved = checkpoint.identity;
  Metadata now = identity;
  // A checkpoint that lacks a setting was made with its default.
  saved.merge(identity_settings({}));
  for (const char* key : {kTracedLoss, kTracedOptimizer, kTracedBy}) saved[key] = now[key];
  // A checkpoint of release 0.1.0 has a number where a built-in model now has its family's name.
  if (const auto kind = saved.find("static.model");
      kind != saved.end() && kind->second.size() == 1 && now["static.model"].size() > 1)
    kind->second = now["static.model"];
  // Its convolutions have no input dilation, which is one of 1.
  for (const auto& [key, value] : now) {
    if (key.find(".options.input_dilation.") != std::string::npos) saved.emplace(key, "1");
  }
  // A checkpoint of release 0.1.0 has no sample of a source without a fingerprint.
  if (std::string& data = saved["data"];
      data.ends_with("\"\"") &&
      now["data"].starts_with(data.substr(0, data.size() - 1) + std::string(kSampled)))
    data = now["data"];
  // Other data is named first, since a model's sizes follow from its data.
  check_same({{"data", saved["data"]}}, {{"data", now["data"]}}, "", options);
  check_same(checkpoint.model.metadata, options.metadata, "model's ", options);
  // Another mesh changes the rounding anyway, and may need other shards.
  for (const char* key : {"mesh", "shards"}) {
    if (!is_on_same_mesh(checkpoint, options)) saved[key] = now[key];
  }
  check_same(saved, now, "", options);
}

}  // namespace shoal::detail
