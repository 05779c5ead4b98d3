#include "runtime/program.h"

#include <algorithm>
#include <array>

#include "base/denormals.h"
#include "base/fail.h"
#include "base/numeric.h"
#include "base/text.h"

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

std::string step_text(const Step& step) {
  std::string op = step.spec.op + to_string(step.spec.attributes);
  if (step.spec.op == kFusedOp) {
    const auto& nodes = step.spec.attributes.graph("body")->nodes();
    op = nodes.empty()
             ? "copy"
             : fmt::format("fused{{{}}}", join(nodes, [](const Node& node) { return node.op; }, " "));
  }
  return fmt::format("{} = {}({}){}{}\n{}", operands_text(step.outputs, step.spec.outputs), op,
                     operands_text(step.inputs, step.spec.inputs), step.scope.empty() ? "" : "  # ",
                     step.scope, indent(step.kernel->details()));
}

}  // namespace

std::size_t pointer_table_bytes(const std::vector<Step>& steps) {
  std::size_t most = 0;
  for (const Step& step : steps) most = std::max(most, step.inputs.size() + step.outputs.size());
  return round_up(most * sizeof(std::byte*), kAlignment);
}

void Program::run(std::span<const std::byte* const> input_data, std::span<std::byte* const> output_data,
                  std::byte* arena, const RunContext& context) const {
  const auto writable = [&](const Address& address) {
    return (address.space == Address::Space::arena ? arena : output_data[address.index]) + address.offset;
  };
  const auto readable = [&](const Address& address) -> const std::byte* {
    if (address.space == Address::Space::input) return input_data[address.index] + address.offset;
    if (address.space == Address::Space::constant) return constants[address.index].get() + address.offset;
    return writable(address);
  };
  const FlushDenormals flush;
  for (const Step& step : steps) {
    if (context.wait.cancellation.cancelled()) fail<Cancelled>("cancelled before {}.", step.spec.op);
    const std::span reads(reinterpret_cast<const std::byte**>(arena), step.inputs.size());
    const std::span writes(reinterpret_cast<std::byte**>(arena) + reads.size(), step.outputs.size());
    std::ranges::transform(step.inputs, reads.begin(), readable);
    std::ranges::transform(step.outputs, writes.begin(), writable);
    step.kernel->run({reads, writes, arena + step.scratch_offset, context});
  }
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
