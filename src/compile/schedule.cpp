#include "compile/schedule.h"

#include <algorithm>
#include <map>
#include <optional>
#include <ranges>
#include <set>
#include <utility>
#include <variant>

#include "compile/batches.h"
#include "compile/fusion.h"
#include "ops/trace.h"

namespace shoal::detail {
namespace {

bool is_add_or_subtract(const Node& node) { return node.op == "add" || node.op == "subtract"; }

/// Walks a graph in order. An elementwise op joins the open loops whose results it reads element for
/// element; a loop closes, and takes its place in the order, when anything else needs one of its results.
/// Where the back end allows, a reduction joins too, and so do the ops on the values that it gives the rows.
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
    batch_loops(schedule_, backend_);
    return std::move(schedule_);
  }

 private:
  Operand new_block(const Type& type, Address address = {}) {
    schedule_.blocks.push_back({type.bytes(), address});
    open_loop_.emplace_back();
    per_.emplace_back();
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
        const Operand operand = for_loop(input, type.size());
        inputs.push_back({operand.block, operand.layout.broadcast(type.shape)});
      }
      values_[node.outputs[0]] = add_to_loop(&node, inputs, type);
      if (is_cheaper_than_its_result(node, inputs)) repeatable_[node.outputs[0]] = {&node, std::move(inputs)};
    } else if (const std::optional<Role> role = reduction_role(node)) {
      values_[node.outputs[0]] = add_reduction(node, *role);
    } else {
      add_kernel(op, node);
    }
  }

  [[nodiscard]] std::optional<Role> reduction_role(const Node& node) const {
    if (node.inputs.size() != 1) return std::nullopt;
    return role_of_reduction(node, graph_.type(node.inputs[0]), backend_);
  }

  /// Widening reads fewer bytes than its result has. A bias, a mean or a factor costs nothing to apply again
  /// to an array that is stored anyway, and that spares writing a second one: every scaled gradient would
  /// else stay alive from its norm to its update.
  [[nodiscard]] bool is_cheaper_than_its_result(const Node& node, const std::vector<Operand>& inputs) const {
    constexpr std::int64_t kFewestRows = 16;
    const Type& first = graph_.type(node.inputs[0]);
    if (first.size() <= 1) return false;
    if (node.op == "cast") return size_of(first.dtype) < size_of(graph_.type(node.outputs[0]).dtype);
    if (open_loop_[inputs[0].block]) return false;
    if (is_add_or_subtract(node))
      return inputs[0].layout.is_dense() &&
             schedule_.blocks[inputs[1].block].bytes * kFewestRows <= first.bytes();
    return node.op == "multiply" && graph_.type(node.inputs[1]).size() == 1 &&
           (inputs[0].layout.is_dense() || is_input(inputs[0]));
  }

  [[nodiscard]] bool is_input(const Operand& operand) const {
    return schedule_.blocks[operand.block].address.space == Address::Space::input;
  }

  /// A loop over `size` elements repeats an op that is cheaper than reading its stored result. Arithmetic on
  /// a temporary is not, if the loop would broadcast it, or if a kernel has it stored anyway.
  Operand for_loop(ValueId value, std::int64_t size) {
    const auto op = repeatable_.find(value);
    const BlockId block = values_[value].block;
    if (op == repeatable_.end() || open_loop_[block]) return values_[value];
    const auto& [node, inputs] = op->second;
    const bool always_pays = node->op == "cast" || (node->op == "multiply" && is_input(inputs[0]));
    if (!always_pays && (graph_.type(value).size() != size || read_by_kernel_.contains(block)))
      return values_[value];
    return values_[value] = add_to_loop(node, inputs, graph_.type(value));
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
      read_by_kernel_.insert(values_[input].block);
      const Layout& layout = values_[input].layout;
      const bool as_it_lies =
          layout.is_dense() || (!op.kernel && backend_.reads_strided(node.op, task.reads.size(), layout));
      const Operand operand = as_it_lies ? values_[input] : dense(input);
      task.reads.push_back(operand.block);
      task.spec.inputs.push_back(operand.layout);
    }
    close_loops_of(task.reads);
    for (const ValueId output : node.outputs) task.writes.push_back(values_[output].block);
    order_.emplace_back(std::move(task));
  }

  /// The role that `input` would give its reader. Nothing unless it is in an open loop that allows the read.
  [[nodiscard]] std::optional<Role> role_from(const Operand& input) const {
    const std::optional<std::size_t> loop = open_loop_[input.block];
    return loop ? role_of_reader(loops_[*loop], per_[input.block], input.layout) : std::nullopt;
  }

  /// Closes the loops of `inputs` that do not agree with `role`, which takes the width of those that do.
  void close_all_but(Role& role, const std::vector<Operand>& inputs) {
    std::vector<BlockId> others;
    for (const Operand& input : inputs) {
      if (const std::optional<Role> offered = role_from(input); offered && offered->agrees_with(role)) {
        role.width = std::max(role.width, offered->width);
      } else {
        others.push_back(input.block);
      }
    }
    close_loops_of(others);
  }

  void close_loops_of(const std::vector<BlockId>& blocks) {
    for (const BlockId block : blocks) {
      if (const std::optional<std::size_t> loop = open_loop_[block]) close(*loop);
    }
  }

  Operand add_to_loop(const Node* node, std::vector<Operand> inputs, const Type& type) {
    if (type.size() == 0) return new_block(type);
    Role role{type.size()};
    for (const Operand& input : inputs) {
      if (const auto offered = role_from(input); offered && offered->per == Loop::Per::row) role = *offered;
    }
    close_all_but(role, inputs);
    const auto is_open = [&](const Operand& input) { return open_loop_[input.block].has_value(); };
    if (std::ranges::none_of(inputs, is_open)) role = {type.size()};
    // A width comes only from the loops that are still open, when they merge.
    role.width = 0;
    return add_member(node, std::move(inputs), type, role);
  }

  Operand add_reduction(const Node& node, const Role& role) {
    const std::vector<Operand> inputs{for_loop(node.inputs[0], role.size)};
    Role reader{role.size, role.width};
    close_all_but(reader, inputs);
    return add_member(&node, inputs, graph_.type(node.outputs[0]), role);
  }

  /// Merges the open loops of `inputs`, or starts a loop.
  Operand add_member(const Node* node, std::vector<Operand> inputs, const Type& type, const Role& role) {
    Operand result = new_block(type);
    std::optional<std::size_t> home;
    for (const Operand& input : inputs) {
      if (const auto loop = open_loop_[input.block]) home = merge(home.value_or(*loop), *loop);
    }
    if (!home) {
      home = loops_.size();
      loops_.push_back({role.size});
      earliest_.emplace_back();
    }
    earliest_[*home] = order_.size();
    loops_[*home].width = std::max(loops_[*home].width, role.width);
    loops_[*home].members.push_back({node, std::move(inputs), result.block, type.dtype, role.per});
    open_loop_[result.block] = home;
    per_[result.block] = role.per;
    return result;
  }

  std::size_t merge(std::size_t into, std::size_t from) {
    if (into == from) return into;
    loops_[into].width = std::max(loops_[into].width, loops_[from].width);
    for (Loop::Member& member : std::exchange(loops_[from].members, {})) {
      open_loop_[member.result] = into;
      loops_[into].members.push_back(std::move(member));
    }
    return into;
  }

  /// A short loop joins one of the short loops before it if it can, since starting a kernel takes longer than
  /// running such a loop.
  void close(std::size_t loop) {
    if (loops_[loop].members.empty()) return;
    for (const Loop::Member& member : loops_[loop].members) open_loop_[member.result].reset();
    Loop closed = std::exchange(loops_[loop], {});
    constexpr std::size_t kFarthest = 8;
    for (auto& item : order_ | std::views::reverse | std::views::take(closed.is_short() ? kFarthest : 0)) {
      Loop* const earlier = std::get_if<Loop>(&item);
      if (earlier == nullptr || !earlier->is_short()) break;
      if (earlier->can_fuse_with(closed)) {
        std::ranges::move(closed.members, std::back_inserter(earlier->members));
        return;
      }
      if (earlier->feeds(closed)) break;
    }
    order_.emplace_back(std::move(closed));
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
  std::map<ValueId, std::pair<const Node*, std::vector<Operand>>> repeatable_;
  std::set<BlockId> read_by_kernel_;
  /// Loops that were closed or merged are left empty.
  std::vector<Loop> loops_;
  /// By loop: how much of the order has to come before it.
  std::vector<std::size_t> earliest_;
  /// By block.
  std::vector<std::optional<std::size_t>> open_loop_;
  std::vector<Loop::Per> per_;
  std::vector<std::variant<Task, Loop>> order_;
};

}  // namespace

Schedule schedule(const Graph& graph, const Backend& backend) { return Scheduler(graph, backend).run(); }

}  // namespace shoal::detail
