#include "ops/op.h"

#include <algorithm>
#include <map>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <utility>

#include "base/fail.h"
#include "ops/eager.h"
#include "ops/rules.h"
#include "ops/trace.h"

namespace shoal::detail {
namespace {

struct Registry {
  std::shared_mutex mutex;
  std::map<std::string, Op, std::less<>> ops;
};

Registry& registry() {
  // Never destroyed: static objects may use arrays during exit.
  static Registry& instance = *std::make_unique<Registry>().release();
  return instance;
}

}  // namespace

Array Batching::spread(std::size_t index) const {
  return mapped[index] ? inputs[index] : repeat_in_front(inputs[index], axis.size);
}

Arrays Batching::spread() const {
  Arrays all;
  for (std::size_t index = 0; index < inputs.size(); ++index) all.push_back(spread(index));
  return all;
}

bool Batching::only_mapped(std::size_t index) const {
  return mapped[index] && std::ranges::count(mapped, true) == 1;
}

const Op& define_op(Op op) {
  const std::unique_lock lock(registry().mutex);
  const std::string name = op.name;
  const auto [entry, is_new] = registry().ops.insert({name, Op{}});
  if (!is_new)
    fail("there is already an op named \"{}\". Choose another name, or define the op once and share it.",
         name);
  entry->second = std::move(op);
  return entry->second;
}

const Op& find_op(std::string_view name) {
  const std::shared_lock lock(registry().mutex);
  const auto found = registry().ops.find(name);
  if (found == registry().ops.end())
    fail("there is no op named \"{}\". Define it before using a graph that calls it.", name);
  return found->second;
}

Arrays apply_op(const Op& op, const Attributes& attributes, const Arrays& inputs) {
  const Types types = types_of(inputs);
  if (std::ranges::any_of(types, [](const Type& type) { return type.kind != Type::Kind::numeric; }))
    fail("{} takes numbers, but was given ({}). Decode byte strings first.", op.name, to_string(types));
  const Types outputs = op.infer(attributes, types);
#ifndef NDEBUG
  if (op.accepts && !op.accepts(attributes, types))
    fail<Error>("{}{} would be refused for ({}) by a server.", op.name, to_string(attributes),
                to_string(types));
#endif
  return is_tracing() ? record(op, attributes, inputs, outputs) : run_now(op, attributes, inputs, outputs);
}

bool has_effects(const Node& node) {
  return find_op(node.op).has_effects ||
         std::ranges::any_of(nested_graphs(node.attributes), [](const GraphPtr& graph) {
           return std::ranges::any_of(graph->nodes(), has_effects);
         });
}

}  // namespace shoal::detail
