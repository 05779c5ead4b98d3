#include "runtime/host_kernel.h"

#include <utility>

namespace shoal::detail {
namespace {

struct Copies {
  std::vector<Buffer> buffers;
  std::vector<const std::byte*> inputs;
  std::vector<std::byte*> outputs;
};

class ThroughHost final : public Kernel {
 public:
  ThroughHost(KernelPtr kernel, KernelSpec spec) : kernel_(std::move(kernel)), spec_(std::move(spec)) {}

  void run(const KernelCall& call) const override {
    run_through_host(call, spec_, kernel_->scratch_bytes(),
                     [&](const KernelCall& copied) { kernel_->run(copied); });
  }

  [[nodiscard]] bool needs_host() const override { return true; }

 private:
  KernelPtr kernel_;
  KernelSpec spec_;
};

}  // namespace

void run_through_host(const KernelCall& call, const KernelSpec& spec, std::size_t scratch_bytes,
                      FunctionRef<void(const KernelCall&)> work) {
  DeviceImpl& device = *call.context.device;
  DeviceImpl& host = host_device();
  device.finish(call.context.wait);
  const auto copies = std::make_shared<Copies>();
  std::vector<const std::byte*>& inputs = copies->inputs;
  std::vector<std::byte*>& outputs = copies->outputs;
  const auto room = [&](std::size_t bytes) {
    return copies->buffers.emplace_back(host.allocate(bytes)).get();
  };
  for (const Layout& input : spec.inputs) {
    const std::size_t bytes = input.size() * size_of(input.dtype);
    std::byte* const copy = room(bytes);
    device.read(call.inputs[inputs.size()], {copy, bytes});
    inputs.push_back(copy);
  }
  for (const Type& output : spec.outputs) outputs.push_back(room(output.bytes()));
  RunContext context = call.context;
  context.device = &host;
  try {
    work({inputs, outputs, room(scratch_bytes), context});
  } catch (...) {
    // Other ranks may still read this one's operands.
    if (context.communicator != nullptr) context.communicator->keep(copies);
    throw;
  }
  for (std::size_t i = 0; i < outputs.size(); ++i)
    device.write({outputs[i], spec.outputs[i].bytes()}, call.outputs[i]);
}

KernelPtr host_kernel(KernelPtr kernel, const KernelSpec& spec, const Backend& backend) {
  if (backend.uses_host_memory()) return kernel;
  return std::make_unique<ThroughHost>(std::move(kernel), spec);
}

}  // namespace shoal::detail
