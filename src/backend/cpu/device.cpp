#include <algorithm>
#include <deque>
#include <fstream>

#include "backend/cpu/chain.h"
#include "backend/cpu/gemm.h"
#include "backend/cpu/instruction.h"
#include "backend/cpu/pages.h"
#include "backend/cpu/registry.h"
#include "base/cores.h"
#include "base/environment.h"
#include "base/fail.h"
#include "base/worker.h"
#include "comm/thread_transport.h"

namespace shoal::detail::cpu {
namespace {

constexpr int kMostThreads = 4096;

class CpuBackend final : public Backend {
 public:
  [[nodiscard]] bool has_kernel(std::string_view op, const Attributes& attributes,
                                const Types& inputs) const override {
    const KernelEntry* entry = find_kernel(op);
    if (entry == nullptr) {
      return (!inputs.empty() && find_vector_op(op, inputs.back().dtype)) ||
             find_instruction(op, attributes, inputs) != nullptr;
    }
    return entry->supports == nullptr || entry->supports(attributes, inputs);
  }

  [[nodiscard]] bool reads_strided(std::string_view op, std::size_t input,
                                   const Layout& layout) const override {
    const KernelEntry* entry = find_kernel(op);
    return entry->reads_strided != nullptr && entry->reads_strided(input, layout);
  }

  [[nodiscard]] KernelPtr bind(const KernelSpec& spec) const override {
    return find_kernel(spec.op)->bind(spec);
  }

  [[nodiscard]] std::unique_ptr<CommunicatorGroup> connect(const Shape& mesh) const override {
    return connect_threads(mesh);
  }

  [[nodiscard]] bool uses_host_memory() const override { return true; }
  [[nodiscard]] std::int64_t panel_columns() const override { return gemm_panel_columns(); }
  [[nodiscard]] LoopLimits loop_limits() const override {
    // A narrower sum would not fill a vector. A wider one would leave too few tasks, which take whole rows.
    return {.fewest_columns = 16, .most_columns = 16384, .batched_operands = 400};
  }
};

const Backend& shared_backend() {
  // Never destroyed, as the devices are not.
  static const Backend& instance = *std::make_unique<CpuBackend>().release();
  return instance;
}

std::string processor_name() {
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    if (const std::size_t colon = line.find(": ");
        line.starts_with("model name") && colon != std::string::npos)
      return line.substr(colon + 2);
  }
  return "CPU";
}

using Cores = std::vector<Topology::Core>;

std::optional<int> home_node(const Cores& cores) {
  if (cores.empty() || !Topology::of_this_process().has_several_nodes()) return std::nullopt;
  // A device that spans nodes has its pages where they are first touched.
  const bool has_one =
      std::ranges::all_of(cores, [&](const Topology::Core& core) { return core.node == cores.front().node; });
  return has_one ? std::optional(cores.front().node) : std::nullopt;
}

class CpuDevice final : public DeviceImpl {
 public:
  /// There is a core for each thread to be pinned to, or none at all.
  CpuDevice(int index, int threads, const Cores& cores)
      : name_(fmt::format("cpu:{}", index)),
        pages_(home_node(cores)),
        allocator_(name_, pages_, CachingAllocator::Reuse::latest) {
    for (int thread = 0; thread < threads; ++thread)
      handles_.push_back(&workers_.emplace_back(name_, cores.empty() ? CpuSet() : cores[thread].cpus));
  }

  [[nodiscard]] const std::string& name() const override { return name_; }
  [[nodiscard]] std::string description() const override {
    return fmt::format("{}, {}", processor_name(), instruction_set());
  }
  [[nodiscard]] const Backend& backend() const override { return shared_backend(); }
  Buffer allocate(std::size_t bytes) override { return allocator_.allocate(bytes); }
  [[nodiscard]] DeviceMemory memory() const override { return allocator_.memory(); }
  void limit_memory(std::size_t bytes) override { allocator_.limit(bytes); }
  [[nodiscard]] const std::vector<Worker*>& workers() const override { return handles_; }

  [[nodiscard]] bool can_use(const DeviceImpl& owner, const std::byte* /*data*/) const override {
    return owner.is_host();
  }
  void read(const std::byte* from, std::span<std::byte> to) override { copy(from, to.data(), to.size()); }
  void write(std::span<const std::byte> from, std::byte* to) override { copy(from.data(), to, from.size()); }
  void copy(const std::byte* from, std::byte* to, std::size_t bytes) override {
    std::copy_n(from, bytes, to);
  }
  void finish(const WaitLimit& /*limit*/) override {}

 private:
  std::string name_;
  Pages pages_;
  CachingAllocator allocator_;
  std::deque<Worker> workers_;
  std::vector<Worker*> handles_;
};

/// `configured` if it is set, then the environment variable, then `otherwise`.
int count_of(int configured, const char* variable, int otherwise) {
  return configured > 0 ? configured : environment_count(variable, 1).value_or(otherwise);
}

void limit_instruction_set() {
  const std::string name = environment("SHOAL_CPU_ISA");
  if (name.empty()) return;
  if (name != "avx2" && name != "baseline")
    fail("SHOAL_CPU_ISA is \"{}\". Set it to avx2 or baseline, or unset it.", name);
  limit_highway(name == "avx2");
}

std::vector<std::unique_ptr<DeviceImpl>> make_devices(const CpuOptions& options) {
  limit_instruction_set();
  const int count = count_of(options.devices, "SHOAL_CPU_DEVICES", usable_cores());
  const int threads = count_of(options.threads, "SHOAL_CPU_THREADS", std::max(usable_cores() / count, 1));
  if (std::int64_t{count} * threads > kMostThreads) {
    fail("{} CPU devices of {} threads were asked for. Keep to {} threads in all.", count, threads,
         kMostThreads);
  }
  // Processes that each took some of the cores would all choose the same ones.
  const bool pins =
      owns_its_cores() && count * threads == usable_cores() && environment_count("SHOAL_CPU_PIN", 0) != 0;
  const std::vector<Cores> places =
      pins ? Topology::of_this_process().place(count, threads) : std::vector<Cores>(count);
  std::vector<std::unique_ptr<DeviceImpl>> made;
  made.reserve(count);
  for (int index = 0; index < count; ++index)
    made.push_back(std::make_unique<CpuDevice>(index, threads, places[index]));
  return made;
}

const PlatformRegistration kPlatform(make_devices);

}  // namespace
}  // namespace shoal::detail::cpu
