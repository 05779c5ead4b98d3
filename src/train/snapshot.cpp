#include "train/snapshot.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "ops/sharded.h"
#include "shoal/detail/usable_memory.h"
#include "shoal/math.h"
#include "step/conversions.h"

namespace shoal::detail {
namespace {

/// Less is written in about the time that the disk takes to confirm it.
constexpr std::int64_t kFewestBytesOfSnapshot = 8 << 20;

/// What this process holds of `x`.
std::int64_t bytes_held(const Array& x) {
  const auto* sharded = held_as<Sharded>(x);
  if (sharded == nullptr) return static_cast<std::int64_t>(x.nbytes());
  std::size_t bytes = 0;
  for (std::size_t i = 0; i < sharded->shards.size(); ++i)
    bytes += after_cuts(type_of(x), sharded->layout->indices[sharded->first_rank + i].cuts).bytes();
  return static_cast<std::int64_t>(bytes);
}

bool are_spoilt(std::span<const std::byte> floats, bool may_be_infinite) {
  const float largest =
      may_be_infinite ? std::numeric_limits<float>::infinity() : std::numeric_limits<float>::max();
  const std::span values(reinterpret_cast<const float*>(floats.data()), floats.size() / sizeof(float));
  return !std::ranges::all_of(values, [&](float value) { return std::abs(value) <= largest; });
}

bool is_spoilt(const Array& x, bool may_be_infinite) {
  if (x.dtype() != DType::f32)
    return is_floating(x.dtype()) && any(may_be_infinite ? isnan(x) : ~isfinite(x)).item<bool>();
  bool spoilt = false;
  // No device need have room for all of it.
  read_in_order(
      x, [&](std::span<const std::byte> bytes) { spoilt = spoilt || are_spoilt(bytes, may_be_infinite); });
  return spoilt;
}

Array checked_when_read(const std::string& name, const Array& x, bool may_be_infinite) {
  if (!is_floating(x.dtype())) return x;
  return make_deferred(type_of(x), [=](std::span<const ElementRun> runs, std::span<std::byte> bytes) {
    read_elements(x, runs, bytes);
    const auto count = static_cast<std::int64_t>(bytes.size() / size_of(x.dtype()));
    if (x.dtype() == DType::f32 ? are_spoilt(bytes, may_be_infinite)
                                : is_spoilt(Array::from_bytes(x.dtype(), {count}, bytes), may_be_infinite))
      throw NotFinite(name);
  });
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
    in_memory += bytes_held(x);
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
  for (Array* x : checkpoint.arrays()) *x = copy_of({*x}).front();
  return checkpoint;
}

void check_finite(const Checkpoint& checkpoint, const std::set<std::string>& parameters) {
  for (const auto& [name, x] : checkpoint.model.arrays) {
    if (is_spoilt(x, !parameters.contains(name))) throw NotFinite(name);
  }
  for (const auto& [name, x] : checkpoint.optimizer) {
    if (is_spoilt(x, false)) throw NotFinite(name);
  }
}

Checkpoint checked_when_read(Checkpoint checkpoint, const std::set<std::string>& parameters) {
  for (auto& [name, x] : checkpoint.model.arrays) x = checked_when_read(name, x, !parameters.contains(name));
  for (auto& [name, x] : checkpoint.optimizer) x = checked_when_read(name, x, false);
  return checkpoint;
}

}  // namespace shoal::detail
