#include "ops/device_scope.h"

#include <deque>
#include <utility>

namespace shoal {
namespace detail {
namespace {

thread_local std::deque<PlacementFunction> device_scopes;

}  // namespace

bool has_device_scope() { return !device_scopes.empty(); }

DeviceName requested_device(OpInfo op) {
  for (std::size_t depth = device_scopes.size(); depth > 0 && device_scopes[depth - 1]; --depth)
    op.device = device_scopes[depth - 1](op);
  return op.device;
}

ExactDevice::ExactDevice(const std::string& device) {
  if (device.empty()) return;
  hiding_.emplace(PlacementFunction());
  pinning_.emplace(device);
}

DeviceName device_name_of(const Device& device) { return DeviceName::parse("/" + device.name()); }

}  // namespace detail

DeviceScope::DeviceScope(std::string_view name)
    : DeviceScope([outer = DeviceName::parse(name)](const OpInfo& op) { return outer.merged(op.device); }) {}
DeviceScope::DeviceScope(const Device& device) : DeviceScope(detail::device_name_of(device).text()) {}
DeviceScope::DeviceScope(PlacementFunction function) { detail::device_scopes.push_back(std::move(function)); }
DeviceScope::~DeviceScope() { detail::device_scopes.pop_back(); }

}  // namespace shoal
