#include "train/agreement.h"

#include <algorithm>
#include <optional>
#include <sstream>

#include "base/fail.h"
#include "cluster/collectives.h"
#include "cluster/job.h"
#include "data/file.h"
#include "ops/storage.h"
#include "shoal/jit.h"
#include "shoal/processes.h"
#include "train/options.h"
#include "train/planner.h"

namespace shoal::detail {
namespace {

std::string digest_of(std::string_view text) {
  Checksum checksum;
  checksum.add_text(text);
  return checksum.hex();
}

/// An optimizer's settings are inside its functions, and show in what those trace to.
std::string digest_of(const optim::Optimizer& optimizer, const FlatModel& model) {
  NamedArrays parameters;
  for (std::size_t i = 0; i < model.paths.size(); ++i) parameters[model.paths[i]] = model.leaves[i];
  return digest_of(shoal::graph_text(
      [&](const NamedArrays& traced) { return optimizer.update(traced, optimizer.init(traced), traced); },
      parameters));
}

}  // namespace

Metadata terms_of(const TrainerOptions& options, const FlatModel& model, const data::Source<Arrays>& source,
                  const optim::Optimizer& optimizer) {
  if (Job::current() == nullptr) return {};
  constexpr std::size_t kLongestValue = 100;
  Metadata terms = identity_of(options, model, source);
  for (const auto& [key, value] : options.metadata)
    terms.emplace("the model's " + key, value.size() > kLongestValue ? digest_of(value) : value);
  for (const auto& [key, value] : settings_of(options)) {
    // Hosts may keep the same files in different places.
    if (!to_string(value).starts_with('/')) terms.emplace(key, to_string(value));
  }
  terms["the digest of the model's shapes"] = digest_of(to_string(types_of(model.leaves)));
  terms["the digest of the optimizer"] = digest_of(optimizer, model);
  if (options.mesh.splits_state()) terms["the number of devices"] = std::to_string(options.devices.size());
  // The Trainer may choose these.
  terms.erase("shards");
  terms.erase("remat");
  return terms;
}

AgreedShards agree_on_shards(int wanted, bool binding, const TrainerOptions& options) {
  int shards = 0;
  int devices = 0;
  bool bound = false;
  for (const std::string& text :
       gather_texts("agreeing on shards", fmt::format("{} {:d} {}", wanted, binding, options.devices.size()),
                    options.wait)) {
    int their_shards = 0;
    bool their_binding = false;
    int their_devices = 0;
    std::istringstream(text) >> their_shards >> their_binding >> their_devices;
    if (their_binding || shards == 0) shards = their_shards;
    bound = bound || their_binding;
    devices += their_devices;
  }
  if (wanted != 0 && wanted != shards) {
    fail("the workers differ: shards is {} here, but {} {}. Pass the same --shards to all.", wanted, shards,
         bound ? "in the running job" : "on another worker");
  }
  return {shards, devices};
}

void choose_layout(const FlatModel& model, const Objective& objective, const optim::Optimizer& optimizer,
                   const AgreedShards& agreed, bool founding, TrainerOptions& options) {
  Planner planner(model, objective, optimizer, options);
  const parallel::Machines machines{process_count(), static_cast<int>(options.devices.size())};
  Mesh mesh = options.mesh;
  if (mesh.splits_state() || (founding && mesh.data > 0 && mesh.data != agreed.devices))
    planner.check(mesh, machines);
  if (!mesh.splits_state()) mesh.data = agreed.devices;

  std::optional<std::int64_t> room;
  for (const Device& device : options.devices) {
    if (const DeviceMemory memory = device.memory(); memory.limit > 0)
      room = std::clamp<std::int64_t>(memory.limit - memory.in_use, 1, room.value_or(memory.limit));
  }
  LayoutPlan layout{mesh, agreed.shards > 0 ? agreed.shards : planner.default_shards(mesh), options.remat};
  if (room) {
    layout = planner.fit(mesh, agreed.shards, machines, *room);
    if (!layout.fits) planner.refuse(layout, machines, *room);
    // A worker that took on more shards would need more memory.
    options.balance = false;
  }
  options.shards = layout.shards;
  options.remat = layout.remat;
}

void agree_on_layout(TrainerOptions& options) {
  const Note own{static_cast<double>(options.shards), options.remat ? 1.0 : 0.0};
  for (const Note& theirs :
       with_processes("fitting the memory", own, options.wait, [](const Channel& /*channel*/) {})) {
    options.shards = std::max(options.shards, static_cast<int>(theirs[0]));
    options.remat = options.remat || theirs[1] > 0;
  }
}

}  // namespace shoal::detail
