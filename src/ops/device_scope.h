#pragma once

#include <optional>
#include <string>

#include "shoal/placement.h"

namespace shoal::detail {

bool has_device_scope();
/// What this thread's scopes ask for. It calls their functions, which may count the op.
DeviceName requested_device(OpInfo op);

/// While it lives, ops are pinned to `device` whatever the outer scopes say. An empty name leaves it to them.
class ExactDevice {
 public:
  explicit ExactDevice(const std::string& device);

 private:
  std::optional<DeviceScope> hiding_, pinning_;
};

/// "/device:CPU:1" for "cpu:1".
DeviceName device_name_of(const Device& device);

}  // namespace shoal::detail
