#include "train/agreement.h"

#include <sstream>

#include "base/fail.h"
#include "cluster/collectives.h"
#include "cluster/job.h"
#include "data/file.h"
#include "ops/storage.h"
#include "shoal/jit.h"
#include "shoal/processes.h"
#include "train/options.h"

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
  terms.erase("shards");
  return terms;
}

int agree_on_shards(int wanted, bool binding, const TrainerOptions& options, std::int64_t examples) {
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
  return shards != 0 ? shards : default_shards(options, devices, examples);
}

}  // namespace shoal::detail
