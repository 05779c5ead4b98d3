#pragma once

// Saying where ops run, in a Session or under jit. Names and scopes follow TensorFlow's.

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "shoal/device.h"

namespace shoal {

/// A device, or with fields left open, a set of them.
struct DeviceName {
  /// Takes such names as "/job:worker/task:1/gpu:0", "/device:CPU:*" and "".
  static DeviceName parse(std::string_view text);

  /// Open if empty or "*", as `type` is.
  std::string job{};
  std::optional<std::int64_t> replica{}, task{};
  /// "CPU" or "GPU".
  std::string type{};
  std::optional<std::int64_t> index{};

  /// This name, with the fields that `inner` sets.
  [[nodiscard]] DeviceName merged(const DeviceName& inner) const;
  /// Whether the two agree wherever neither is open.
  [[nodiscard]] bool matches(const DeviceName& other) const;
  /// "/job:worker/task:1/device:GPU:0".
  [[nodiscard]] std::string text() const;

  friend bool operator==(const DeviceName&, const DeviceName&) = default;
};

/// What a placement function knows of an op.
struct OpInfo {
  std::string_view op;
  bool is_variable = false;
  /// Of a variable, or of the op's results.
  std::int64_t bytes = 0;
  /// What the scopes inside this one have asked for.
  DeviceName device{};
};

/// Gives the whole name for an op, so it should keep what it wants of `op.device`.
using PlacementFunction = std::function<DeviceName(const OpInfo& op)>;

/// Pins the ops that this thread traces while it lives. Scopes nest, and the inner one wins field by field.
/// A gradient goes where its op is. Ops that run at once are not affected.
class DeviceScope {
 public:
  explicit DeviceScope(std::string_view name);
  explicit DeviceScope(const Device& device);
  /// An empty function hides all outer scopes.
  explicit DeviceScope(PlacementFunction function);
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();
};

struct ReplicaSetterOptions {
  int ps_tasks = 1;
  std::string ps_device = "/job:ps";
  std::string worker_device = "/job:worker";
  /// Otherwise an op that an inner scope has pinned is left alone.
  bool merge_devices = true;
  /// Gives a variable to the task with the fewest bytes so far, and not to the next in turn.
  bool balance_by_size = false;
};

/// Spreads variables over the parameter servers, and puts all other ops on the worker.
PlacementFunction replica_device_setter(const ReplicaSetterOptions& options);

struct PlacementOptions {
  /// Chooses a device for each op within its pin, from measured times, transfers and memory. Otherwise an op
  /// goes to the first device that its pin allows.
  bool automatic = false;
  /// Widens a pin that cannot be met, rather than throw.
  bool soft = false;
  /// Reports each op's device.
  bool log = false;
  /// The most bytes that a device is planned to hold. 0 for no limit.
  std::int64_t device_memory = 0;
  /// Between two tasks, in bytes per second.
  double bandwidth = 1e9;
  /// How many independent ops of a call a device runs at once, and how many threads each may use. 0 takes the
  /// device's threads, with its share of those of unused devices.
  int inter_op_threads = 0, intra_op_threads = 0;
};

}  // namespace shoal
