#include "runtime/program.h"

#include <algorithm>
#include <array>
#include <ranges>

#include "base/denormals.h"
#include "base/fail.h"
#include "base/profile.h"
#include "base/text.h"
#include "runtime/pointer_table.h"

namespace shoal::detail {
namespace {

std::string address_text(const Address& address) {
  constexpr std::array kSpaces{"arena", "input", "output", "constant"};
  std::string text = kSpaces.at(static_cast<std::size_t>(address.space));
  if (address.space != Address::Space::arena) text += std::to_string(address.index);
  return address.offset == 0 ? text : fmt::format("{}+{}", text, address.offset);
}

template <class Described>
std::string operands_text(const std::vector<Address>& addresses, const std::vector<Described>& described) {
  std::size_t index = 0;
  return join(addresses, [&](const Address& address) {
    return fmt::format("{}: {}", address_text(address), to_string(described[index++]));
  });
}

std::string step_name(const KernelSpec& spec) {
  if (spec.op != kFusedOp) return spec.op;
  const auto& nodes = spec.attributes.graph("body")->nodes();
  return nodes.empty()
             ? "copy"
             : fmt::format("fused{{{}}}", join(nodes, [](const Node& node) { return node.op; }, " "));
}

Work work_of(const Step& step) {
  const KernelSpec& spec = step.spec;
  const bool fused = spec.op == kFusedOp;
  Work work{step_name(spec),     {},
            step.scope,          step.flops,
            bytes_touched(spec), !fused && !nested_graphs(spec.attributes).empty()};
  const auto operand = [](const Layout& layout) {
    return to_string(Type{layout.dtype, layout.shape}) + (layout.is_dense() ? "" : "'");
  };
  const auto largest = [](const auto& operands) {
    return std::ranges::max(operands | std::views::transform(&Layout::size));
  };
  work.operands = fused ? std::to_string(largest(spec.inputs)) : join(spec.inputs, operand);
  return work;
}

void run_profiled(const Step& step, const KernelCall& call) {
  Work work = work_of(step);
  // The caches are cold after a kernel, and a needless call would add to its time.
  const bool is_queued = !call.context.device->is_host();
  const ProfileClock::time_point start = ProfileClock::now();
  profile_kernel(work, call.context.track, [&] {
    step.kernel->run(call);
    if (is_queued) call.context.device->finish(call.context.wait);
  });
  // Every rank's wait is on its own track. The first rank's is shown once more, and not counted again.
  if (step.communicates && call.context.communicator->rank() == 0) {
    work.uncounted = true;
    record_work(work, kCommunicationTrack, start);
  }
}

std::string step_text(const Step& step) {
  const std::string op = step_name(step.spec) + to_string(step.spec.attributes);
  return fmt::format("{} = {}({}){}{}\n{}", operands_text(step.outputs, step.spec.outputs), op,
                     operands_text(step.inputs, step.spec.inputs), step.scope.empty() ? "" : "  # ",
                     step.scope, indent(step.kernel->details()));
}

}  // namespace

double bytes_touched(const KernelSpec& spec) {
  double total = 0;
  for (const Type& output : spec.outputs) total += static_cast<double>(output.bytes());
  for (const Layout& input : spec.inputs) {
    auto bytes = static_cast<double>(size_of(input.dtype));
    for (int axis = 0; axis < input.rank(); ++axis)
      bytes *= input.strides[axis] == 0 ? 1 : static_cast<double>(input.shape[axis]);
    total += bytes;
  }
  return total;
}

void Program::run(std::span<const std::byte* const> input_data, std::span<std::byte* const> output_data,
                  std::byte* arena, const RunContext& context, const StepObserver& observer) const {
  const ProgramMemory memory{input_data, output_data, arena, constants};
  if (!launcher) return run_steps(0, steps.size(), memory, context, observer);
  launcher->run(*this, memory, context, observer);
  if (observer) (*observer)(steps.size());
}

void Program::run_steps(std::size_t begin, std::size_t end, const ProgramMemory& memory,
                        const RunContext& context, const StepObserver& observer) const {
  const auto writable = [&](const Address& address) {
    return (address.space == Address::Space::arena ? memory.arena : memory.outputs[address.index]) +
           address.offset;
  };
  const auto readable = [&](const Address& address) -> const std::byte* {
    if (address.space == Address::Space::input) return memory.inputs[address.index] + address.offset;
    if (address.space == Address::Space::constant)
      return memory.constants[address.index].get() + address.offset;
    return writable(address);
  };
  const FlushDenormals flush;
  const bool profiled = is_profiling();
  PointerTable table;
  for (std::size_t index = begin; index < end; ++index) {
    const Step& step = steps[index];
    if (context.wait.cancellation.cancelled()) fail<Cancelled>("cancelled before {}.", step.spec.op);
    const auto [reads, writes] = table.sized(step.inputs.size(), step.outputs.size());
    std::ranges::transform(step.inputs, reads.begin(), readable);
    std::ranges::transform(step.outputs, writes.begin(), writable);
    const KernelCall call{reads, writes, memory.arena + step.scratch_offset, context};
    profiled ? run_profiled(step, call) : step.kernel->run(call);
    if (observer) (*observer)(index + 1);
  }
}

std::vector<std::size_t> Program::steps_until_outputs() const {
  std::vector<std::size_t> counts(outputs.size());
  for (std::size_t step = 0; step < steps.size(); ++step) {
    for (const Address& address : steps[step].outputs) {
      if (address.space == Address::Space::output) counts[address.index] = step + 1;
    }
  }
  return counts;
}

std::vector<std::size_t> output_buckets(const Types& outputs) {
  constexpr std::size_t kMostBuckets = 8;
  constexpr std::size_t kSmallestBucket = std::size_t{4} << 20;
  std::size_t total = 0;
  for (const Type& type : outputs) total += type.bytes();
  std::vector<std::size_t> firsts;
  for (std::size_t output = outputs.size(), bytes = 0; output-- > 1;) {
    bytes += outputs[output].bytes();
    total -= outputs[output].bytes();
    const std::size_t buckets_left = kMostBuckets - firsts.size();
    if (buckets_left == 1 || std::min(bytes, total) < kSmallestBucket || bytes * buckets_left < bytes + total)
      continue;
    firsts.push_back(output);
    bytes = 0;
  }
  firsts.push_back(0);
  return firsts;
}

std::string to_string(const Program& program) {
  std::string body = fmt::format("arena: {}\n", format_bytes(program.arena_bytes));
  for (std::size_t output = 0; output < program.donors.size(); ++output) {
    if (const auto& donor = program.donors[output])
      body += fmt::format("output{} takes over input{}\n", output, *donor);
  }
  for (const Step& step : program.steps) body += step_text(step);
  return fmt::format("program({}) -> ({}) {{\n{}}}\n", to_string(program.inputs), to_string(program.outputs),
                     indent(body));
}

}  // namespace shoal::detail
