#include "backend/cpu/loop_body.h"

#include <algorithm>
#include <utility>

namespace shoal::detail::cpu {
namespace {

/// Where the compiler makes no jumps of a chain's calls, this bounds the depth of the stack.
constexpr std::size_t kMostOpsOfChain = 64;

struct LoopOp {
  ValueIds operands;
  ValueId result;
  /// A sum of columns has neither of these.
  std::optional<VectorOp> in_chain{};
  Instruction instruction = nullptr;
  double parameter = 0;
  std::optional<std::size_t> output{};
  /// Whether it goes on with the chain of the op before.
  bool continues = false;
};

double parameter_of(const Attributes& attributes) {
  for (const auto& [name, value] : attributes) {
    if (const auto* number = std::get_if<double>(&value)) return *number;
  }
  return 0;
}

/// The graph's nodes, and a copy for each output that has no node of its own. Copies have values beyond the
/// graph's.
std::vector<LoopOp> loop_ops_of(const Graph& graph) {
  std::vector<LoopOp> ops;
  for (const Node& node : graph.nodes()) {
    const bool is_sum = node.op == "reduce_sum";
    if (is_sum && std::ranges::count(graph.outputs(), node.outputs[0]) == 0) continue;
    LoopOp& op = ops.emplace_back(LoopOp{node.inputs, node.outputs[0]});
    if (is_sum) continue;
    op.in_chain = find_vector_op(node.op, graph.type(node.inputs.back()).dtype);
    if (!op.in_chain) op.instruction = find_instruction(node.op, node.attributes, graph.types(node.inputs));
    op.parameter = parameter_of(node.attributes);
  }
  for (std::size_t output = 0; output < graph.outputs().size(); ++output) {
    const ValueId value = graph.outputs()[output];
    auto writer = std::ranges::find(ops, value, &LoopOp::result);
    if (writer == ops.end() || writer->output) {
      const auto copy = static_cast<ValueId>(graph.value_count() + output);
      writer =
          ops.insert(ops.end(), {{value}, copy, std::nullopt, copy_instruction(graph.type(value).dtype)});
    }
    writer->output = output;
  }
  for (std::size_t index = 1; index < ops.size(); ++index)
    ops[index].continues = ops[index].in_chain && ops[index - 1].in_chain && index % kMostOpsOfChain != 0;
  return ops;
}

/// Gives values their slots, and writes the steps and links of a body.
class BodyWriter {
 public:
  BodyWriter(const Graph& graph, std::span<const LoopBody::Source> sources, bool has_long_outputs,
             LoopBody& body)
      : body_(body), ops_(loop_ops_of(graph)), values_(graph.value_count() + body.outputs) {
    for (std::size_t index = 0; index < ops_.size(); ++index) {
      for (const ValueId operand : ops_[index].operands) {
        Value& value = values_[operand];
        ++value.reads;
        value.last_read_by = index;
        value.only_chains_read = value.only_chains_read && ops_[index].in_chain;
      }
      values_[ops_[index].result].wants_prefetch = has_long_outputs && ops_[index].output;
    }
    for (std::size_t input = 0; input < body.inputs; ++input) {
      Value& value = values_[graph.inputs()[input]];
      value.slot = input;
      value.is_one_block = sources[input] == LoopBody::Source::scalar && value.only_chains_read;
      value.wants_prefetch = sources[input] == LoopBody::Source::stream;
      body.needs_one_block.push_back(value.is_one_block);
      body.last_read_by.push_back(value.last_read_by);
    }
  }

  void run() {
    for (std::size_t index = 0; index < ops_.size(); ++index) {
      const LoopOp& op = ops_[index];
      // The result is placed first: one of another width must not share a temporary with an operand.
      if (!stays_in_registers(index)) place(op);
      op.in_chain ? add_links(index) : add_step(op);
      if (op.output && (op.in_chain || op.instruction != nullptr)) body_.written_by[*op.output] = index;
      for (const ValueId operand : op.operands) {
        Value& value = values_[operand];
        if (value.last_read_by == index && std::exchange(value.holds_temporary, false))
          free_slots_.push_back(*value.slot);
      }
    }
  }

 private:
  struct Value {
    /// None for one that never leaves the processor's registers.
    std::optional<std::uint32_t> slot;
    std::size_t reads = 0, last_read_by = 0;
    bool only_chains_read = true, is_one_block = false, wants_prefetch = false, holds_temporary = false;
  };

  /// Which operand of an op is the result of the op before it in its chain, if a link can take it there.
  [[nodiscard]] std::optional<std::size_t> held_operand(std::size_t index) const {
    if (index == ops_.size() || !ops_[index].continues) return std::nullopt;
    const ValueIds& operands = ops_[index].operands;
    const std::size_t place = std::ranges::find(operands, ops_[index - 1].result) - operands.begin();
    return place < std::min(operands.size(), std::tuple_size_v<VectorOp>) ? std::optional(place)
                                                                          : std::nullopt;
  }

  [[nodiscard]] bool stays_in_registers(std::size_t index) const {
    return !ops_[index].output && values_[ops_[index].result].reads == 1 && held_operand(index + 1);
  }

  void place(const LoopOp& op) {
    Value& value = values_[op.result];
    if (op.output) {
      value.slot = body_.inputs + *op.output;
      return;
    }
    if (free_slots_.empty()) free_slots_.push_back(body_.inputs + body_.outputs + body_.temporaries++);
    value.slot = free_slots_.back();
    value.holds_temporary = true;
    free_slots_.pop_back();
  }

  void add_step(const LoopOp& op) {
    LoopBody::Step step{LoopBody::Step::Kind::instruction, *values_[op.result].slot, {}, op.instruction};
    std::ranges::transform(op.operands, step.operands.begin(),
                           [&](ValueId value) { return *values_[value].slot; });
    if (op.instruction == nullptr) {
      step.kind = LoopBody::Step::Kind::sum;
      step.place = body_.sums.size();
      body_.sums.push_back(*op.output);
    }
    body_.steps.push_back(step);
  }

  void add_links(std::size_t index) {
    const LoopOp& op = ops_[index];
    if (!op.continues)
      body_.steps.push_back({LoopBody::Step::Kind::chain, static_cast<std::uint32_t>(body_.links.size())});
    for (const ValueId operand : op.operands) prefetch(operand);
    const std::optional<std::size_t> held = held_operand(index);
    if (!held) add_link(body_.kit.load, {op.operands[0]});
    add_link((*op.in_chain)[held.value_or(0)], op.operands, op.parameter);
    prefetch(op.result);
    if (values_[op.result].slot) add_link(body_.kit.store, {op.result});
    if (index + 1 == ops_.size() || !ops_[index + 1].continues) add_link(body_.kit.end, {});
  }

  void prefetch(ValueId value) {
    if (std::exchange(values_[value].wants_prefetch, false)) add_link(body_.kit.prefetch, {value});
  }

  void add_link(LinkCode code, const ValueIds& operands, double parameter = 0) {
    Link link{code, {}, {}, static_cast<float>(parameter), static_cast<float>(1 - parameter)};
    for (std::size_t index = 0; index < operands.size(); ++index) {
      link.slots.at(index) = values_[operands[index]].slot.value_or(0);
      link.advances.at(index) = values_[operands[index]].is_one_block ? 0 : -1;
    }
    body_.links.push_back(link);
  }

  LoopBody& body_;
  std::vector<LoopOp> ops_;
  std::vector<Value> values_;
  std::vector<std::uint32_t> free_slots_;
};

}  // namespace

LoopBody::LoopBody(const Graph& graph, std::span<const Source> sources, bool has_long_outputs)
    : inputs(graph.inputs().size()), outputs(graph.outputs().size()), written_by(outputs) {
  for (ValueId value = 0; value < graph.value_count(); ++value)
    widest = std::max(widest, size_of(graph.type(value).dtype));
  BodyWriter(graph, sources, has_long_outputs, *this).run();
  for (std::size_t output = 0; output < outputs; ++output)
    element_bytes.push_back(
        written_by[output] ? static_cast<std::int32_t>(size_of(graph.type(graph.outputs()[output]).dtype))
                           : 0);
}

}  // namespace shoal::detail::cpu
