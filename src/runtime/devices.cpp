#include <algorithm>
#include <atomic>
#include <cctype>
#include <mutex>

#include "base/fail.h"
#include "base/text.h"
#include "runtime/backend.h"
#include "shoal/processes.h"

namespace shoal {
namespace detail {
namespace {

struct Platforms {
  std::mutex mutex;
  std::vector<DeviceFactory> factories;
  CpuOptions cpu_options;
  std::vector<std::unique_ptr<DeviceImpl>> devices;
  std::vector<Device> handles;
};

Platforms& platforms() {
  // Never destroyed: arrays in other static objects give their memory back to a device during exit.
  static Platforms& instance = *std::make_unique<Platforms>().release();
  return instance;
}

const std::vector<Device>& start_devices() {
  Platforms& all = platforms();
  const std::lock_guard lock(all.mutex);
  for (const DeviceFactory factory : all.factories) {
    for (auto& device : factory(all.cpu_options))
      all.handles.emplace_back(*all.devices.emplace_back(std::move(device)));
  }
  return all.handles;
}

std::atomic<std::int64_t> bytes_to_host = 0;
std::atomic<std::int64_t> bytes_to_devices = 0;
std::atomic<std::int64_t> system_allocations = 0;

}  // namespace

PlatformRegistration::PlatformRegistration(DeviceFactory factory) {
  platforms().factories.push_back(factory);
}

DeviceImpl& default_device() { return devices().front().impl(); }

std::vector<Device> distinct_devices(std::string_view caller, const std::vector<Device>& chosen) {
  for (const Device& device : chosen) {
    if (std::ranges::count(chosen, device) > 1)
      fail("{}: {} is listed twice. List each device once.", caller, device.name());
  }
  return chosen.empty() ? devices() : chosen;
}

Team team_of(const std::vector<Device>& devices) {
  // More threads than cores would only take turns, but a device keeps the threads that were asked for.
  const auto most = static_cast<std::size_t>(std::max(usable_cores(), devices.front().threads()));
  std::vector<Worker*> workers;
  for (const Device& device : devices) {
    for (Worker* worker : device.impl().workers()) {
      if (workers.size() < most) workers.push_back(worker);
    }
  }
  workers.erase(workers.begin());
  return Team(std::move(workers));
}

void count_bytes_to_host(std::size_t bytes) { bytes_to_host += static_cast<std::int64_t>(bytes); }
void count_bytes_to_device(std::size_t bytes) { bytes_to_devices += static_cast<std::int64_t>(bytes); }
void count_system_allocation() { ++system_allocations; }

}  // namespace detail

const std::string& Device::name() const { return impl_->name(); }
std::string Device::description() const { return impl_->description(); }
int Device::threads() const { return static_cast<int>(impl_->workers().size()); }

DeviceMemory Device::memory() const { return impl_->memory(); }

void Device::limit_memory(std::int64_t bytes) const {
  if (bytes < 0) detail::fail("limit_memory: the limit is {} bytes. Use 0 for none, or more.", bytes);
  impl_->limit_memory(static_cast<std::size_t>(bytes));
}

void configure_cpu(const CpuOptions& options) {
  if (options.devices < 0 || options.threads < 0) {
    detail::fail(
        "configure_cpu: {} devices of {} threads were asked for. Use positive counts, or 0 for the default.",
        options.devices, options.threads);
  }
  detail::Platforms& all = detail::platforms();
  const std::lock_guard lock(all.mutex);
  if (!all.devices.empty()) {
    detail::fail("configure_cpu: the devices are already in use. Call it before making any array.");
  }
  all.cpu_options = options;
}

const std::vector<Device>& devices() {
  static const std::vector<Device>& started = detail::start_devices();
  return started;
}

int local_device_count() { return static_cast<int>(devices().size()); }
int device_count() { return local_device_count() * process_count(); }

Device find_device(std::string_view name) {
  std::string wanted(name);
  std::ranges::transform(wanted, wanted.begin(), [](unsigned char letter) { return std::tolower(letter); });
  for (const std::string_view prefix : {"/", "device:"}) {
    if (wanted.starts_with(prefix)) wanted.erase(0, prefix.size());
  }
  const auto found = std::ranges::find(devices(), wanted, &Device::name);
  if (found == devices().end()) {
    detail::fail(
        "there is no device \"{}\"{}. Choose from {}, or set SHOAL_CPU_DEVICES for more CPU devices.", name,
        wanted.starts_with("gpu") ? ", since this build has no back end for GPUs" : "",
        detail::join(devices(), [](const Device& device) { return device.name(); }));
  }
  return *found;
}

MemoryCounters memory_counters() {
  return {detail::bytes_to_host, detail::bytes_to_devices, detail::system_allocations};
}

}  // namespace shoal
