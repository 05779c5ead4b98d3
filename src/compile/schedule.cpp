#include "compile/schedule.h"

#include <algorithm>
#include <map>
#include <optional>
#include <utility>
#include <variant>

#include "compile/fusion.h"
#include "ops/trace.h"

namespace shoal::detail {
namespace {

/// Walks a graph in order. An elementwise op joins the open loops whose results it reads element for
/// element; a loop closes, and takes its place in the order, when anything else needs one of its results.
/// Open loops therefore never depend on each other, and merging them makes no cycle.
class Scheduler {
 public:
  Scheduler(const Graph& graph, const Backend& backend)
      : graph_(graph), backend_(backend), values_(graph.value_count()), copies_(graph.value_count()) {}

  Schedule run() {
    for (std::size_t index = 0; index < graph_.inputs().size(); ++index) {
      const ValueId input = graph_.inputs()[index];
      values_[input] = new_block(graph_.type(input), {Address::Space::input, index});
    }
    for (const Node& node : graph_.nodes()) add(node);
    for (std::size_t index = 0; index < graph_.outputs().size(); ++index) place_output(index);
    close_the_rest();
    emit_tasks();
    return std::move(schedule_);
  }

 private:
  Operand new_block(const Type& type, Address address = {}) {
    schedule_.blocks.push_back({type.bytes(), address});
    open_loop_.emplace_back();
    return {schedule_.blocks.size() - 1, Layout::dense(type)};
  }

  void add(const Node& node) {
    const Op& op = find_op(node.op);
    if (node.op == kConstantOp) {
      values_[node.outputs[0]] =
          new_block(graph_.type(node.outputs[0]), {Address::Space::constant, schedule_.constants.size()});
      schedule_.constants.push_back(contents(constant_of(node)).data);
    } else if (op.view) {
      for (std::size_t output = 0; output < node.outputs.size(); ++output)
        values_[node.outputs[output]] = view(op, node, output);
    } else if (op.elementwise) {
      const Type& type = graph_.type(node.outputs[0]);
      std::vector<Operand> inputs;
      for (const ValueId input : node.inputs) {
        const Operand operand = for_loop(input);
        inputs.push_back({operand.block, operand.layout.broadcast(type.shape)});
      }
      if (scales_an_input(node, inputs)) scalings_[node.outputs[0]] = {&node, inputs};
      values_[node.outputs[0]] = add_to_loop(&node, std::move(inputs), type);
    } else {
      add_kernel(op, node);
    }
  }

  [[nodiscard]] bool scales_an_input(const Node& node, const std::vector<Operand>& inputs) const {
    return node.op == "multiply" && graph_.type(node.inputs[0]).size() > 1 &&
           graph_.type(node.inputs[1]).size() == 1 &&
           schedule_.blocks[inputs[0].block].address.space == Address::Space::input;
  }

  /// A loop scales an input of the program again rather than read a stored result, which could stay alive for
  /// long: every gradient would, from its norm to its update.
  Operand for_loop(ValueId value) {
    const auto scaling = scalings_.find(value);
    if (scaling != scalings_.end() && !open_loop_[values_[value].block]) {
      values_[value] = add_to_loop(scaling->second.first, scaling->second.second, graph_.type(value));
    }
    return values_[value];
  }

  Operand view(const Op& op, const Node& node, std::size_t output) {
    const Operand& source = values_[node.inputs[0]];
    if (auto layout = op.view(node.attributes, source.layout, output))
      return {source.block, std::move(*layout)};
    const Operand copy = dense(node.inputs[0]);
    return {copy.block, op.view(node.attributes, copy.layout, output).value()};
  }

  Operand dense(ValueId value) {
    if (values_[value].layout.is_dense()) return values_[value];
    std::optional<Operand>& copy = copies_[value];
    if (!copy) copy = add_to_loop(nullptr, {values_[value]}, graph_.type(value));
    return *copy;
  }

  void add_kernel(const Op& op, const Node& node) {
    const Types outputs = graph_.types(node.outputs);
    for (const ValueId output : node.outputs) values_[output] = new_block(graph_.type(output));
    if (std::ranges::all_of(outputs, [](const Type& type) { return type.size() == 0; }) && !has_effects(node))
      return;

    Task task{{node.op, node.attributes, {}, outputs}, node.annotation.scope};
    for (const ValueId input : node.inputs) {
      const Layout& layout = values_[input].layout;
      const bool as_it_lies =
          layout.is_dense() || (!op.kernel && backend_.reads_strided(node.op, task.reads.size(), layout));
      const Operand operand = as_it_lies ? values_[input] : dense(input);
      task.reads.push_back(operand.block);
      task.spec.inputs.push_back(operand.layout);
    }
    for (const BlockId block : task.reads) {
      if (const auto loop = open_loop_[block]) close(*loop);
    }
    for (const ValueId output : node.outputs) task.writes.push_back(values_[output].block);
    order_.emplace_back(std::move(task));
  }

  Operand add_to_loop(const Node* node, std::vector<Operand> inputs, const Type& type) {
    Operand result = new_block(type);
    if (type.size() == 0) return result;
    for (const Operand& input : inputs) {
      const auto loop = open_loop_[input.block];
      if (loop && (loops_[*loop].size != type.size() || !input.layout.is_dense())) close(*loop);
    }
    std::optional<std::size_t> home;
    for (const Operand& input : inputs) {
      if (const auto loop = open_loop_[input.block]) home = merge(home.value_or(*loop), *loop);
    }
    if (!home) {
      home = loops_.size();
      loops_.push_back({type.size()});
      earliest_.emplace_back();
    }
    earliest_[*home] = order_.size();
    loops_[*home].members.push_back({node, std::move(inputs), result.block, type.dtype});
    open_loop_[result.block] = home;
    return result;
  }

  std::size_t merge(std::size_t into, std::size_t from) {
    if (into == from) return into;
    for (Loop::Member& member : std::exchange(loops_[from].members, {})) {
      open_loop_[member.result] = into;
      loops_[into].members.push_back(std::move(member));
    }
    return into;
  }

  void close(std::size_t loop) {
    if (loops_[loop].members.empty()) return;
    for (const Loop::Member& member : loops_[loop].members) open_loop_[member.result].reset();
    order_.emplace_back(std::exchange(loops_[loop], {}));
  }

  /// Loops that only write outputs run as soon as they can. That frees their inputs, and lets an output be
  /// sent while the program goes on.
  void close_the_rest() {
    std::vector<std::vector<Loop>> before(order_.size() + 1);
    for (std::size_t loop = 0; loop < loops_.size(); ++loop) {
      if (!loops_[loop].members.empty()) before[earliest_[loop]].push_back(std::move(loops_[loop]));
    }
    std::vector<std::variant<Task, Loop>> order;
    for (std::size_t place = 0; place < before.size(); ++place) {
      std::ranges::move(before[place], std::back_inserter(order));
      if (place < order_.size()) order.push_back(std::move(order_[place]));
    }
    order_ = std::move(order);
  }

  /// An output is computed in place, unless it is part of a block or its block has another address already.
  void place_output(std::size_t index) {
    const Type& type = graph_.type(graph_.outputs()[index]);
    Operand operand = values_[graph_.outputs()[index]];
    const Block block = schedule_.blocks[operand.block];
    if (block.address.space != Address::Space::arena || block.bytes != type.bytes() ||
        !operand.layout.is_dense()) {
      operand = add_to_loop(nullptr, {operand}, type);
    }
    schedule_.blocks[operand.block].address = {Address::Space::output, index};
  }

  void emit_tasks() {
    std::vector<bool> kept;
    for (const Block& block : schedule_.blocks) kept.push_back(block.address.space == Address::Space::output);
    for (const auto& item : order_) {
      if (const auto* loop = std::get_if<Loop>(&item)) {
        loop->mark_reads(kept);
      } else {
        for (const BlockId block : std::get<Task>(item).reads) kept[block] = true;
      }
    }
    for (auto& item : order_) {
      const auto* loop = std::get_if<Loop>(&item);
      Task task = loop != nullptr ? loop->task(kept) : std::move(std::get<Task>(item));
      if (loop == nullptr || !task.writes.empty()) schedule_.tasks.push_back(std::move(task));
    }
  }

  const Graph& graph_;
  const Backend& backend_;
  Schedule schedule_;
  /// By value: where it lies, and its dense copy if one was needed.
  std::vector<Operand> values_;
  std::vector<std::optional<Operand>> copies_;
  std::map<ValueId, std::pair<const Node*, std::vector<Operand>>> scalings_;
  /// Loops that were closed or merged are left empty.
  std::vector<Loop> loops_;
  /// By loop: how much of the order has to come before it.
  std::vector<std::size_t> earliest_;
  /// By block.
  std::vector<std::optional<std::size_t>> open_loop_;
  std::vector<std::variant<Task, Loop>> order_;
};

}  // namespace

Schedule schedule(const Graph& graph, const Backend& backend) { return Scheduler(graph, backend).run(); }

}  // namespace shoal::detail
