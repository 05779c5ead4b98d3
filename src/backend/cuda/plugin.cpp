// The back end, and the plug-in's entry point.

#include <charconv>
#include <map>

#include "backend/cuda/collectives.h"
#include "backend/cuda/compiler.h"
#include "backend/cuda/launch.h"
#include "backend/cuda/launcher.h"
#include "backend/cuda/local_cards.h"
#include "backend/cuda/self_check.h"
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

/// A kernel as the engine gets it, which may run it outside a program.
class RestoringKernel final : public Kernel {
 public:
  explicit RestoringKernel(KernelPtr kernel) : kernel_(std::move(kernel)) {}

  void run(const KernelCall& call) const override {
    const RestoreContext restore;
    kernel_->run(call);
  }
  [[nodiscard]] std::size_t scratch_bytes() const override { return kernel_->scratch_bytes(); }
  [[nodiscard]] bool can_overwrite(std::size_t input, std::size_t output) const override {
    return kernel_->can_overwrite(input, output);
  }

 private:
  KernelPtr kernel_;
};

class CudaBackend final : public Backend {
 public:
  [[nodiscard]] bool has_kernel(std::string_view op, const Attributes& attributes,
                                const Types& inputs) const override {
    const auto found = entries().find(op);
    if (found == entries().end()) return is_fusible(op, attributes, inputs);
    const RestoreContext restore;
    return found->second.supports == nullptr || found->second.supports(attributes, inputs);
  }

  [[nodiscard]] bool reads_strided(std::string_view op, std::size_t input,
                                   const Layout& layout) const override {
    const auto reads = entries().at(op).reads_strided;
    return reads != nullptr && reads(input, layout);
  }

  [[nodiscard]] KernelPtr bind(const KernelSpec& spec) const override {
    const RestoreContext restore;
    return std::make_unique<RestoringKernel>(entries().at(spec.op).bind(spec));
  }

  [[nodiscard]] std::unique_ptr<CommunicatorGroup> connect(const Shape& mesh) const override {
    return connect_threads(mesh);
  }

  [[nodiscard]] bool uses_host_memory() const override { return false; }
  [[nodiscard]] LoopLimits loop_limits() const override {
    // A kernel takes 32,764 bytes of arguments. A loop of two operands has eight words, and none has more for
    // each.
    constexpr std::size_t kMostOperands = 1000;
    return {.row_width = kWidestRow,
            .fewest_columns = 1,
            .most_columns = INT64_MAX,
            .batched_operands = kMostOperands};
  }
  [[nodiscard]] std::shared_ptr<Launcher> launcher(const Program& program) const override {
    return make_launcher(program);
  }
  void run_collective(const Collective& collective, const KernelSpec& spec,
                      const KernelCall& call) const override {
    const RestoreContext restore;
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

Gpus make_gpus(const GpuOptions& options) {
  const CUresult started = cuInit(0);
  if (started == CUDA_ERROR_NO_DEVICE)
    return {.absence = "NVIDIA's driver finds no card. See nvidia-smi and CUDA_VISIBLE_DEVICES"};
  if (started != CUDA_SUCCESS)
    return {.fault = fmt::format("NVIDIA's driver does not start (error {}). See nvidia-smi",
                                 static_cast<int>(started))};
  load_compiler();
  Gpus gpus{.check = fault_of};
  int count = 0;
  check(cuDeviceGetCount(&count), "cuDeviceGetCount");
  std::vector<std::shared_ptr<Card>> cards;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    const auto card = std::make_shared<Card>(ordinal, options);
    const std::string reason = why_not_a_target(card->architecture());
    reason.empty() ? cards.push_back(card)
                   : void(gpus.fault = fmt::format("{} is left out: {}", card->description(), reason));
  }
  // An old card comes first, since no driver would help it.
  if (cards.empty()) return gpus;
  int version = 0;
  check(cuDriverGetVersion(&version), "cuDriverGetVersion");
  if (version / 1000 < CUDA_VERSION / 1000) {
    return {.fault =
                fmt::format("NVIDIA's driver is for CUDA {}, and the plug-in for CUDA {}. Update the driver",
                            version / 1000, CUDA_VERSION / 1000)};
  }
  const CardRange own = own_cards(static_cast<int>(cards.size()));
  first = cards[own.first].get();
  const auto backend = std::make_shared<CudaBackend>();
  for (const std::shared_ptr<Card>& card : std::span(cards).subspan(own.first, own.count)) {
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
