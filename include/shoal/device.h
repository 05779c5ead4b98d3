#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace shoal {

namespace detail {
class DeviceImpl;
}

/// In bytes, of arrays and of the scratch memory of programs.
struct DeviceMemory {
  std::int64_t in_use = 0;
  /// The most in use since the limit was last set.
  std::int64_t peak = 0;
  /// 0 for none.
  std::int64_t limit = 0;
};

/// A handle to a device. Devices live as long as the process; handles are cheap and thread-safe.
class Device {
 public:
  explicit Device(detail::DeviceImpl& impl) : impl_(&impl) {}

  /// "cpu:0".
  [[nodiscard]] const std::string& name() const;
  /// The processor and the instruction set in use. Runs give the same bits where this is the same.
  [[nodiscard]] std::string description() const;
  [[nodiscard]] int threads() const;

  [[nodiscard]] DeviceMemory memory() const;
  /// From now on, a request that would take the device past `bytes` throws OutOfMemory. 0 lifts the limit.
  /// A Trainer fits its step to the limit that its devices have when it is made.
  void limit_memory(std::int64_t bytes) const;

  [[nodiscard]] detail::DeviceImpl& impl() const { return *impl_; }
  friend bool operator==(const Device&, const Device&) = default;

 private:
  detail::DeviceImpl* impl_;
};

struct CpuOptions {
  /// 0 takes SHOAL_CPU_DEVICES, or else one device per usable core.
  int devices = 0;
  /// Threads per device. 0 takes SHOAL_CPU_THREADS, or else an equal share of the usable cores.
  int threads = 0;
};

/// Sets up the CPU devices. Call it before anything else uses a device; later it throws.
void configure_cpu(const CpuOptions& options);

/// The cores this process may use, given its affinity mask and its cgroup's quota.
int usable_cores();

/// Every device, the default one first.
const std::vector<Device>& devices();
int device_count();
/// The devices of this process.
int local_device_count();

/// Finds "cpu:1", also spelled "/cpu:1" or "/device:CPU:1". The error lists the choices.
Device find_device(std::string_view name);

/// Running totals for this process, to check that data stays where it should.
struct MemoryCounters {
  /// Bytes read back by the host, or gathered from the shards of an array.
  std::int64_t bytes_to_host = 0;
  /// Bytes copied to a device, from the host or from another device.
  std::int64_t bytes_to_devices = 0;
  /// Blocks that devices took from the system rather than from their caches.
  std::int64_t system_allocations = 0;
};
MemoryCounters memory_counters();

}  // namespace shoal
