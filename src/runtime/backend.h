#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/communicator.h"
#include "runtime/kernel.h"
#include "shoal/device.h"

namespace shoal::detail {

/// Device memory. The last owner hands it back to the device's cache; views alias a larger block.
using Buffer = std::shared_ptr<std::byte>;

/// The op that stands for a group of elementwise ops. Its "body" is a graph over scalars. Its inputs have
/// one element count, any shapes and any strides; its outputs are flat. With an empty body it copies.
inline constexpr std::string_view kFusedOp = "fused";

/// The kernels and the transport of one kind of device.
class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  /// For an elementwise op: whether it may stand in a fused body.
  [[nodiscard]] virtual bool has_kernel(std::string_view op, const Attributes& attributes,
                                        const Types& inputs) const = 0;
  [[nodiscard]] virtual bool reads_strided(std::string_view op, std::size_t input,
                                           const Layout& layout) const = 0;
  [[nodiscard]] virtual KernelPtr bind(const KernelSpec& spec) const = 0;
  [[nodiscard]] virtual std::unique_ptr<CommunicatorGroup> connect(const Shape& mesh) const = 0;
};

class DeviceImpl {
 public:
  DeviceImpl() = default;
  DeviceImpl(const DeviceImpl&) = delete;
  DeviceImpl& operator=(const DeviceImpl&) = delete;
  virtual ~DeviceImpl() = default;

  [[nodiscard]] virtual const std::string& name() const = 0;
  [[nodiscard]] virtual std::string description() const = 0;
  [[nodiscard]] virtual const Backend& backend() const = 0;
  /// Aligned, with any content, and never null. Throws OutOfMemory.
  virtual Buffer allocate(std::size_t bytes) = 0;
  [[nodiscard]] virtual DeviceMemory memory() const = 0;
  virtual void limit_memory(std::size_t bytes) = 0;
  /// The first runs this device's programs, unless the caller stands in for it. The others help.
  [[nodiscard]] virtual const std::vector<Worker*>& workers() const = 0;
};

using DeviceFactory = std::vector<std::unique_ptr<DeviceImpl>> (*)(const CpuOptions& options);

/// A back end defines one of these. Its factory is called when devices are first needed.
struct PlatformRegistration {
  explicit PlatformRegistration(DeviceFactory factory);
};

DeviceImpl& default_device();

/// `chosen`, or every device if it is empty. Throws if one is listed twice.
std::vector<Device> distinct_devices(std::string_view caller, const std::vector<Device>& chosen);

/// The caller, standing in for the first device's first worker, with the other workers of `devices`.
Team team_of(const std::vector<Device>& devices);

// These feed `memory_counters()`.
void count_bytes_to_host(std::size_t bytes);
void count_bytes_to_device(std::size_t bytes);
void count_system_allocation();

}  // namespace shoal::detail
