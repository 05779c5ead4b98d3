// The back end, and the plug-in's entry point.

#include <array>
#include <charconv>
#include <map>

#include "backend/cuda/collectives.h"
#include "backend/cuda/device.h"
#include "backend/cuda/launcher.h"
#include "backend/cuda/registry.h"
#include "base/environment.h"
#include "base/fail.h"
#include "comm/thread_transport.h"
#include "runtime/gpu_plugin.h"

namespace shoal::detail {
namespace cuda {
namespace {

constexpr int kMostSplit = 64;

std::map<std::string_view, KernelEntry>& entries() {
  // Never destroyed: static objects may use arrays during exit.
  static auto& instance = *std::make_unique<std::map<std::string_view, KernelEntry>>().release();
  return instance;
}

Card* first = nullptr;

class CudaBackend final : public Backend {
 public:
  [[nodiscard]] bool has_kernel(std::string_view op, const Attributes& attributes,
                                const Types& inputs) const override {
    const auto found = entries().find(op);
    if (found == entries().end()) return is_fusible(op, attributes, inputs);
    return found->second.supports == nullptr || found->second.supports(attributes, inputs);
  }

  [[nodiscard]] bool reads_strided(std::string_view op, std::size_t input,
                                   const Layout& layout) const override {
    const auto reads = entries().at(op).reads_strided;
    return reads != nullptr && reads(input, layout);
  }

  [[nodiscard]] KernelPtr bind(const KernelSpec& spec) const override {
    return entries().at(spec.op).bind(spec);
  }

  [[nodiscard]] std::unique_ptr<CommunicatorGroup> connect(const Shape& mesh) const override {
    return connect_threads(mesh);
  }

  [[nodiscard]] bool uses_host_memory() const override { return false; }
  [[nodiscard]] std::shared_ptr<Launcher> launcher(const Program& program) const override {
    return make_launcher(program);
  }
  void run_collective(const Collective& collective, const KernelSpec& spec,
                      const KernelCall& call) const override {
    cuda::run_collective(collective, spec, call);
  }
};

double memory_fraction() {
  const std::string text = environment("SHOAL_GPU_MEMORY_FRACTION");
  if (text.empty()) return 0;
  double fraction = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), fraction);
  if (error != std::errc() || end != text.data() + text.size() || !(fraction > 0 && fraction <= 1))
    fail("SHOAL_GPU_MEMORY_FRACTION is \"{}\". Set it to a number above 0 and up to 1, or unset it.", text);
  return fraction;
}

GpuOptions with_environment(GpuOptions options) {
  if (options.split == 0) options.split = environment_count("SHOAL_GPU_SPLIT", 1).value_or(1);
  if (options.split > kMostSplit)
    fail("a card was to be split into {} devices. Keep to {}.", options.split, kMostSplit);
  if (options.memory_fraction == 0) options.memory_fraction = memory_fraction();
  options.tf32 = options.tf32 || environment_count("SHOAL_GPU_TF32", 0).value_or(0) > 0;
  return options;
}

/// The workers on a host get equal runs of its cards, or share them in turn if there are too few.
std::pair<int, int> own_cards(int cards) {
  constexpr std::array<std::pair<const char*, const char*>, 3> kLaunchers{
      {{"SHOAL_LOCAL_RANK", "SHOAL_LOCAL_WORKERS"},
       {"LOCAL_RANK", "LOCAL_WORLD_SIZE"},
       {"OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"}}};
  for (const auto& [rank_variable, workers_variable] : kLaunchers) {
    const std::optional<int> workers = environment_count(workers_variable, 1);
    const std::optional<int> rank = workers ? environment_count(rank_variable, 0) : std::nullopt;
    if (!rank) continue;
    const int each = std::max(cards / *workers, 1);
    return {*rank % (cards / each) * each, each};
  }
  return {0, cards};
}

Gpus make_gpus(const GpuOptions& options) {
  int version = 0;
  check(cuDriverGetVersion(&version), "cuDriverGetVersion");
  const CUresult started = cuInit(0);
  if (started == CUDA_ERROR_NO_DEVICE)
    return {.absence = "NVIDIA's driver finds no card. See nvidia-smi and CUDA_VISIBLE_DEVICES"};
  if (started != CUDA_SUCCESS)
    return {.absence = fmt::format("NVIDIA's driver does not start (error {}). See nvidia-smi",
                                   static_cast<int>(started))};
  if (version / 1000 < CUDA_VERSION / 1000) {
    return {.absence =
                fmt::format("NVIDIA's driver is for CUDA {}, and the plug-in for CUDA {}. Update the driver",
                            version / 1000, CUDA_VERSION / 1000)};
  }
  int cards = 0;
  check(cuDeviceGetCount(&cards), "cuDeviceGetCount");
  const auto [begin, count] = own_cards(cards);
  const auto backend = std::make_shared<CudaBackend>();
  Gpus gpus;
  for (int ordinal = begin; ordinal < begin + count; ++ordinal) {
    const auto card = std::make_shared<Card>(ordinal, options);
    if (ordinal == begin) first = card.get();
    for (int part = 0; part < options.split; ++part)
      gpus.devices.push_back(
          std::make_unique<GpuDevice>(fmt::format("gpu:{}", gpus.devices.size()), card, backend));
  }
  return gpus;
}

}  // namespace

Registration::Registration(const KernelEntry& entry) { entries().emplace(entry.op, entry); }

Card& first_card() { return *first; }

}  // namespace cuda

extern "C" void shoal_make_gpus(const GpuOptions& options, Gpus& gpus) {
  gpus = cuda::make_gpus(cuda::with_environment(options));
}

}  // namespace shoal::detail
