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
  /// All that the process may have of a GPU's card. 0 for a CPU device, which shares the host's memory.
  std::int64_t of_card = 0;
};

/// A handle to a device. Devices live as long as the process; handles are cheap and thread-safe.
class Device {
 public:
  explicit Device(detail::DeviceImpl& impl) : impl_(&impl) {}

  /// "cpu:0" or "gpu:0".
  [[nodiscard]] const std::string& name() const;
  /// The processor and its instruction set, or the card. Where this is the same, so are all bits.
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

struct GpuOptions {
  /// Devices per card. 0 takes SHOAL_GPU_SPLIT, or else one.
  int split = 0;
  /// The share of each card that this process may take. 0 takes SHOAL_GPU_MEMORY_FRACTION, or else no cap.
  double memory_fraction = 0;
  /// Lets f32 products and convolutions round their operands to TF32. SHOAL_GPU_TF32=1 does so too.
  bool tf32 = false;
};

/// Sets up the GPUs, if there are any. Call it before anything else uses a device; later it throws.
void configure_gpu(const GpuOptions& options);

/// The cores this process may use, given its affinity mask and its cgroup's quota. The hardware threads of
/// one core count once.
int usable_cores();

/// The GPUs if there are any, and otherwise the CPU devices. The first is the default.
const std::vector<Device>& devices();
/// From now on `devices()` is `chosen`, so work that names no device stays on them. They are of one kind.
/// An empty list undoes it.
void set_default_devices(const std::vector<Device>& chosen);
/// The GPUs, then the CPU devices.
const std::vector<Device>& all_devices();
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
