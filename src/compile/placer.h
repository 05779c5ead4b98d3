#pragma once

// Choosing a device for each node.

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "graph/flow.h"
#include "shoal/cancellation.h"
#include "shoal/placement.h"

namespace shoal::detail {

/// The devices that there are. Asking may take a call to another task.
class DeviceDirectory {
 public:
  virtual ~DeviceDirectory() = default;

  /// The complete names that match `pin`, the default first. With `all` unset, the first is enough.
  virtual std::vector<DeviceName> find(const DeviceName& pin, bool all) = 0;
  /// The task within `pin` that every master chooses for shared state. It is empty if there is none, or no
  /// choice.
  virtual DeviceName home_for(const DeviceName& /*pin*/) { return {}; }
  /// For errors.
  virtual std::string choices() = 0;
};

/// By node. One that is not placed has none.
using Placements = std::vector<std::optional<DeviceName>>;

/// Places the `needed` nodes that have no device yet, and gives a line for each. Ops on a resource go where
/// it is.
std::vector<std::string> place(const Flow& flow, const std::vector<bool>& needed,
                               const PlacementOptions& options, DeviceDirectory& directory,
                               Placements& placements, const WaitLimit& limit);

void check_placement(const PlacementOptions& options);

/// "/job:ps/task:0" for a device of that task.
DeviceName task_of(DeviceName device);

/// The node of the resource that `node` works on, or else `node` itself.
std::size_t anchor_of(const Flow& flow, const std::vector<std::size_t>& producers, std::size_t node);

}  // namespace shoal::detail
