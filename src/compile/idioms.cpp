#include "compile/idioms.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <ranges>

#include "base/numeric.h"
#include "compile/idiom.h"
#include "ops/promotion.h"
#include "ops/trace.h"

namespace shoal::detail {
namespace {

/// The arithmetic with which models write their constants, such as 1 / sqrt(depth).
std::optional<double> evaluate(const Node& node, const Type& type, const std::vector<double>& x) {
  if (node.op == kConstantOp) {
    const PauseTracing pause;
    return type.size() == 1 ? std::optional(constant_of(node).item<double>()) : std::nullopt;
  }
  if (node.op == "reshape" || node.op == "broadcast") return x[0];
  if (!is_floating(type.dtype) || is_half(type.dtype)) return std::nullopt;
  if (node.op == "cast") return x[0];
  if (node.op == "negate") return -x[0];
  if (node.op == "sqrt") return std::sqrt(x[0]);
  if (node.op == "rsqrt") return 1 / std::sqrt(x[0]);
  if (node.op == "add") return x[0] + x[1];
  if (node.op == "subtract") return x[0] - x[1];
  if (node.op == "multiply") return x[0] * x[1];
  return node.op == "divide" ? std::optional(x[0] / x[1]) : std::nullopt;
}

using Matcher = std::optional<Idiom> (*)(const GraphIndex& index, const Node& anchor);

Matcher matcher_for(const Node& node) {
  if (node.op == "divide") return match_attention;
  if (node.op == "rsqrt" || node.op == "sqrt") return match_norm;
  const bool is_gate = node.op == "tanh" || node.op == "erf" || node.op == "erfc" || node.op == "sigmoid";
  return is_gate ? match_activation : nullptr;
}

/// By result.
std::map<ValueId, Idiom> find_idioms(const Graph& graph) {
  std::map<ValueId, Idiom> idioms;
  std::optional<GraphIndex> index;
  for (const Node& node : graph.nodes()) {
    const Matcher match = matcher_for(node);
    if (match == nullptr || graph.type(node.outputs[0]).dtype != DType::f32 ||
        graph.type(node.outputs[0]).size() == 0)
      continue;
    if (!index) index.emplace(graph);
    if (std::optional<Idiom> idiom = match(*index, node)) idioms.emplace(idiom->result, std::move(*idiom));
  }
  return idioms;
}

bool is_needed(const Node& node, const Mask& needed) {
  return has_effects(node) ||
         std::ranges::any_of(node.outputs, [&](ValueId value) -> bool { return needed[value]; });
}

/// By value: whether anything reads it once the idioms are replaced.
Mask needed_values(const Graph& graph, const std::map<ValueId, Idiom>& idioms) {
  Mask needed(graph.value_count());
  for (const ValueId value : graph.outputs()) needed[value] = true;
  for (const Node& node : graph.nodes() | std::views::reverse) {
    if (!is_needed(node, needed)) continue;
    const auto idiom = node.outputs.empty() ? idioms.end() : idioms.find(node.outputs[0]);
    for (const ValueId value : idiom != idioms.end() ? idiom->second.operands : node.inputs)
      needed[value] = true;
  }
  return needed;
}

}  // namespace

GraphIndex::GraphIndex(const Graph& graph)
    : graph_(graph),
      producers_(graph.value_count()),
      readers_(graph.value_count()),
      numbers_(graph.value_count()) {
  for (const Node& node : graph.nodes()) {
    std::vector<double> operands;
    for (const ValueId input : node.inputs) {
      readers_[input].push_back(&node);
      if (const std::optional<double> operand = numbers_[input]) operands.push_back(*operand);
    }
    for (const ValueId output : node.outputs) producers_[output] = &node;
    if (node.outputs.size() == 1 && operands.size() == node.inputs.size())
      numbers_[node.outputs[0]] = evaluate(node, graph.type(node.outputs[0]), operands);
  }
}

const Node* GraphIndex::producer(ValueId value, std::string_view op) const {
  return producers_[value] != nullptr && producers_[value]->op == op ? producers_[value] : nullptr;
}

ValueId GraphIndex::before(ValueId value, std::initializer_list<std::string_view> ops) const {
  while (producers_[value] != nullptr && std::ranges::count(ops, producers_[value]->op) > 0)
    value = producers_[value]->inputs[0];
  return value;
}

std::optional<double> GraphIndex::number(ValueId value) const { return numbers_[value]; }

GraphPtr with_idioms_as_ops(const Graph& graph) {
  std::map<const Node*, Attributes> with_new_bodies;
  for (const Node& node : graph.nodes()) {
    for (const auto& [name, value] : node.attributes) {
      const auto* const body = std::get_if<GraphPtr>(&value);
      const GraphPtr replaced = body != nullptr ? with_idioms_as_ops(**body) : nullptr;
      if (!replaced) continue;
      Attributes& attributes = with_new_bodies.try_emplace(&node, node.attributes).first->second;
      attributes = attributes.with(name, replaced);
    }
  }
  const std::map<ValueId, Idiom> idioms = find_idioms(graph);
  if (idioms.empty() && with_new_bodies.empty()) return nullptr;

  const Mask needed = needed_values(graph, idioms);
  // An idiom's operands are read by its own nodes, and so are seen here before its result is.
  Arrays seen(graph.value_count());
  return rewrite(graph, [&](const Node& node, const Arrays& inputs) {
    for (std::size_t i = 0; i < inputs.size(); ++i) seen[node.inputs[i]] = inputs[i];
    if (!is_needed(node, needed)) return Arrays(node.outputs.size());
    if (const auto found = node.outputs.empty() ? idioms.end() : idioms.find(node.outputs[0]);
        found != idioms.end()) {
      Arrays operands;
      for (const ValueId value : found->second.operands) operands.push_back(seen[value]);
      return convert({found->second.compute(operands)}, graph.types(node.outputs));
    }
    const auto changed = with_new_bodies.find(&node);
    return apply_op(find_op(node.op), changed != with_new_bodies.end() ? changed->second : node.attributes,
                    inputs);
  });
}

}  // namespace shoal::detail
