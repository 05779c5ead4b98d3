#include <algorithm>
#include <memory>
#include <vector>

#include "base/numeric.h"
#include "compile/compile.h"
#include "runtime/pointer_table.h"
#include "transform/scan.h"

namespace shoal::detail {
namespace {

/// Runs the compiled body once per step. The carry alternates between the outputs and a spare in scratch
/// memory, such that the last step writes the outputs.
class ScanKernel final : public Kernel {
 public:
  ScanKernel(const KernelSpec& spec, const Backend& backend)
      : form_(spec.attributes), body_(compile(*form_.body, backend)) {
    std::size_t end = 0;
    for (std::size_t i = 0; i < form_.carried; ++i) {
      spare_offsets_.push_back(end);
      end += round_up(body_.inputs[i].bytes(), kAlignment);
    }
    arena_offset_ = end;
    for (const Type& type : body_.inputs) input_bytes_.push_back(type.bytes());
    for (const Type& type : body_.outputs) output_bytes_.push_back(type.bytes());
  }

  void run(const KernelCall& call) const override {
    PointerTable table;
    const auto [reads, writes] = table.sized(body_.inputs.size(), body_.outputs.size());
    std::ranges::copy(call.inputs, reads.begin());
    const auto [length, reverse] = form_.steps;
    for (std::int64_t step = 0; step < length; ++step) {
      const auto row = static_cast<std::size_t>(reverse ? length - 1 - step : step);
      const bool to_outputs = (length - step) % 2 == 1;
      for (std::size_t i = form_.carried; i < form_.carried + form_.scanned; ++i)
        reads[i] = call.inputs[i] + row * input_bytes_[i];
      for (std::size_t i = 0; i < form_.carried; ++i)
        writes[i] = to_outputs ? call.outputs[i] : call.scratch + spare_offsets_[i];
      for (std::size_t i = form_.carried; i < writes.size(); ++i)
        writes[i] = call.outputs[i] + row * output_bytes_[i];
      body_.run(reads, writes, call.scratch + arena_offset_, call.context);
      std::copy_n(writes.begin(), form_.carried, reads.begin());
    }
    for (std::size_t i = 0; length == 0 && i < form_.carried; ++i)
      call.context.device->copy(call.inputs[i], call.outputs[i], input_bytes_[i]);
  }

  [[nodiscard]] std::size_t scratch_bytes() const override { return arena_offset_ + body_.arena_bytes; }
  [[nodiscard]] bool needs_host() const override {
    return form_.steps.length == 0 ||
           std::ranges::any_of(body_.steps, [](const Step& step) { return step.kernel->needs_host(); });
  }
  [[nodiscard]] std::string details() const override { return to_string(body_); }

 private:
  ScanForm form_;
  Program body_;
  std::vector<std::size_t> input_bytes_, output_bytes_, spare_offsets_;
  std::size_t arena_offset_ = 0;
};

}  // namespace

KernelPtr bind_scan(const KernelSpec& spec, const Backend& backend) {
  return std::make_unique<ScanKernel>(spec, backend);
}

}  // namespace shoal::detail
