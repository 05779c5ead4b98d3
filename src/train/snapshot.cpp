#include "train/snapshot.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "ops/storage.h"
#include "shoal/detail/usable_memory.h"
#include "shoal/math.h"
#include "step/conversions.h"

namespace shoal::detail {
namespace {

/// Less is written in about the time that the disk takes to confirm it.
constexpr std::int64_t kFewestBytesOfSnapshot = 8 << 20;

/// The copy in a file, if a mesh has made one.
const Array* fetched_copy(const Array& x) {
  const auto* sharded = held_as<Sharded>(x);
  return sharded != nullptr && sharded->fetched.defined() ? &sharded->fetched : nullptr;
}

bool is_spoilt(const Array& x, bool may_be_infinite) {
  if (x.dtype() != DType::f32)
    return is_floating(x.dtype()) && any(may_be_infinite ? isnan(x) : ~isfinite(x)).item<bool>();
  const float largest =
      may_be_infinite ? std::numeric_limits<float>::infinity() : std::numeric_limits<float>::max();
  bool is_sound = true;
  // No device need have room for all of it.
  read_in_order(x, [&](std::span<const std::byte> bytes) {
    const std::span values(reinterpret_cast<const float*>(bytes.data()), bytes.size() / sizeof(float));
    is_sound =
        is_sound && std::ranges::all_of(values, [&](float value) { return std::abs(value) <= largest; });
  });
  return !is_sound;
}

}  // namespace

bool suits_a_snapshot(const Checkpoint& checkpoint, std::span<const Device> devices) {
  std::int64_t all = 0;
  std::int64_t in_memory = 0;
  // A mesh's parts would be copied on their own cards, and other arrays go to the host.
  bool is_sharded = false;
  for (const auto& [name, x] : to_weights(checkpoint).arrays) {
    if (!x.defined()) continue;
    is_sharded = is_sharded || held_as<Sharded>(x) != nullptr;
    all += static_cast<std::int64_t>(x.nbytes());
    if (fetched_copy(x) == nullptr) in_memory += static_cast<std::int64_t>(x.nbytes());
  }
  if (all < kFewestBytesOfSnapshot) return false;
  if (in_memory < kFewestBytesOfSnapshot) return true;
  std::int64_t held = 0;
  for (const Device& device : devices) {
    const DeviceMemory memory = device.memory();
    if (memory.of_card > 0 ? is_sharded : memory.limit > 0) return false;
    if (memory.of_card == 0) held += memory.peak;
  }
  // Other workers may share the host.
  return held + in_memory <= usable_memory() / 4;
}

Checkpoint snapshot_of(Checkpoint checkpoint) {
  std::vector<NamedArrays*> parts{&checkpoint.model.arrays, &checkpoint.optimizer, &checkpoint.best.arrays,
                                  &checkpoint.strategy};
  for (NamedArrays& own : checkpoint.workers) parts.push_back(&own);
  for (NamedArrays* part : parts) {
    for (auto& [name, x] : *part) {
      if (x.defined()) x = fetched_copy(x) != nullptr ? Array(*fetched_copy(x)) : copy_of({x}).front();
    }
  }
  return checkpoint;
}

std::optional<std::string> find_non_finite(const Checkpoint& checkpoint,
                                           const std::set<std::string>& parameters) {
  for (const auto& [name, x] : checkpoint.model.arrays) {
    if (is_spoilt(x, !parameters.contains(name))) return name;
  }
  for (const auto& [name, x] : checkpoint.optimizer) {
    if (is_spoilt(x, false)) return name;
  }
  return std::nullopt;
}

}  // namespace shoal::detail
