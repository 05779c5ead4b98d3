#include <cctype>

#include "commands.h"
#include "output.h"
#include "values.h"

namespace shoal::cli {
namespace {

bool is_gpu(const Device& device) { return device.name().starts_with("gpu"); }

}  // namespace

std::vector<Device> Hardware::start(int wanted) const {
  CpuOptions cpu{devices.empty() ? wanted / process_count() : 0, threads};
  const bool counted =
      !devices.empty() && (std::isdigit(static_cast<unsigned char>(devices[0])) != 0 || devices[0] == '-');
  if (counted) parse({devices, "--devices", 1}, cpu.devices);
  configure_cpu(cpu);
  std::vector<Device> chosen = counted || devices.empty() ? shoal::devices() : std::vector<Device>();
  // A count makes that many CPU devices, but can only choose among GPUs.
  if (cpu.devices > 0 && is_gpu(chosen.front())) {
    chosen.clear();
    for (int index = 0; index < cpu.devices; ++index)
      chosen.push_back(find_device(fmt::format("gpu:{}", index)));
  }
  for (const std::string& name : split_list(counted ? "" : devices)) chosen.push_back(find_device(name));
  // Otherwise a stray op would open a card that was left out, and round as that does.
  if (!chosen.empty() && is_gpu(all_devices().front())) set_default_devices({chosen.front()});
  for (const Device& device : chosen) device.limit_memory(device_memory.bytes);
  return chosen;
}

void Hardware::join() const {
  distributed::JobOptions options;
  if (timeout_seconds > 0) options.timeout = Seconds(timeout_seconds);
  if (min_workers > 0) options.min_workers = min_workers;
  distributed::initialize(options);
}

WaitLimit Hardware::wait() const {
  WaitLimit limit;
  // In a job it is the time-out for heartbeats, and a slow step must not count as a lost worker.
  const double least = distributed::is_initialized() ? limit.timeout.count() : 0;
  if (timeout_seconds > least) limit.timeout = Seconds(timeout_seconds);
  return limit;
}

void list_devices(const Hardware& hardware) {
  const std::vector<Device> chosen = hardware.start();
  for (const Device& device : hardware.devices.empty() ? all_devices() : chosen) {
    print_result(fmt::format("{:<7} {:<11} {}\n", device.name(),
                             is_gpu(device) ? "CUDA" : count_of(device.threads(), "thread"),
                             device.description()));
  }
}

}  // namespace shoal::cli
