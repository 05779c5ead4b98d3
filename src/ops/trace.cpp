#include "ops/trace.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <unordered_map>
#include <utility>

#include "base/fail.h"
#include "graph/flow.h"
#include "ops/device_scope.h"
#include "ops/rules.h"
#include "shoal/jit.h"

namespace shoal {
namespace detail {
namespace {

thread_local Trace* innermost = nullptr;

const Op& kConstant = define_op({
    .name = std::string(kConstantOp),
    .infer =
        [](const Attributes& attributes, const Types& /*inputs*/) {
          return Types{{attributes.dtype("dtype"), attributes.integers("shape"), attributes.flag("weak")}};
        },
    .accepts = takes_none,
});

Attribute constant_value(const Array& x) {
  if (const auto* literal = held_as<Literal>(x)) {
    return std::visit([](auto number) { return Attribute(number); }, *literal);
  }
  return Blob{contents(x).data, x.nbytes()};
}

}  // namespace

/// A graph under construction. The traces of a thread form a stack, and ops go to the innermost.
class Trace {
 public:
  Trace() : outer_(std::exchange(innermost, this)) {}
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;
  ~Trace() { innermost = outer_; }

  Array add_input(const Type& type) { return tracer(graph_.add_input(type)); }

  Arrays add_node(const Op& op, const Attributes& attributes, const Arrays& inputs, const Types& types) {
    Node node{op.name, attributes, values_of(inputs), {}, annotation};
    if (has_device_scope()) {
      OpInfo info{op.name};
      for (const Type& type : types) info.bytes += static_cast<std::int64_t>(known_bytes(type));
      node.annotation.device = requested_device(info).text();
    }
    Arrays outputs;
    for (const ValueId value : graph_.add_node(std::move(node), types)) outputs.push_back(tracer(value));
    return outputs;
  }

  Closure finish(const Arrays& outputs) {
    graph_.set_outputs(values_of(outputs));
    return {std::make_shared<const Graph>(std::move(graph_)), std::move(captures_)};
  }

  [[nodiscard]] bool is_within(std::uint64_t id) const {
    return id == id_ || (outer_ != nullptr && outer_->is_within(id));
  }

  [[nodiscard]] std::uint64_t id() const { return id_; }

  Annotation annotation;

 private:
  static std::uint64_t next_id() {
    static std::atomic<std::uint64_t> count = 0;
    return ++count;
  }

  [[nodiscard]] Array tracer(ValueId value) const {
    return make_array(graph_.type(value), Traced{id_, value});
  }

  ValueIds values_of(const Arrays& arrays) {
    ValueIds values;
    values.reserve(arrays.size());
    for (const Array& x : arrays) values.push_back(value_of(x));
    return values;
  }

  ValueId value_of(const Array& x) {
    const auto* traced = held_as<Traced>(x);
    if (traced != nullptr && traced->trace == id_) return traced->value;
    if (const auto known = outsiders_.find(&x.impl()); known != outsiders_.end()) return known->second.second;
    const ValueId value = traced != nullptr ? capture(x) : embed(x);
    outsiders_.try_emplace(&x.impl(), x, value);
    return value;
  }

  ValueId capture(const Array& x) {
    check_not_leaked(x);
    captures_.push_back(x);
    return graph_.add_input(type_of(x));
  }

  ValueId embed(const Array& x) {
    const Type& type = type_of(x);
    const Attributes attributes{
        {"value", constant_value(x)}, {"dtype", type.dtype}, {"shape", type.shape}, {"weak", type.weak}};
    return graph_.add_node({kConstant.name, attributes}, {type}).front();
  }

  Trace* outer_;
  std::uint64_t id_ = next_id();
  Graph graph_;
  Arrays captures_;
  /// Holding each array keeps its address from being used again.
  std::unordered_map<const ArrayImpl*, std::pair<Array, ValueId>> outsiders_;
};

bool is_tracing() { return innermost != nullptr; }
std::uint64_t current_trace() { return is_tracing() ? innermost->id() : 0; }

Arrays record(const Op& op, const Attributes& attributes, const Arrays& inputs, const Types& outputs) {
  return innermost->add_node(op, attributes, inputs, outputs);
}

void check_not_leaked(const Array& x) {
  const auto* traced = held_as<Traced>(x);
  if (traced == nullptr || (is_tracing() && innermost->is_within(traced->trace))) return;
  fail(
      "the tracer {} has leaked out of the transformed function that made it, or to another thread. Return "
      "it from that function instead of storing it.",
      to_string(type_of(x)));
}

PauseTracing::PauseTracing() : paused_(std::exchange(innermost, nullptr)) {}
PauseTracing::~PauseTracing() { innermost = paused_; }

Closure trace(const Types& types, FunctionRef<Arrays(const Arrays&)> function) {
  Trace recording;
  Arrays inputs;
  inputs.reserve(types.size());
  for (const Type& type : types) inputs.push_back(recording.add_input(type));
  return recording.finish(function(inputs));
}

Arrays share_captures(std::vector<Closure>& closures) {
  Arrays all;
  for (const Closure& closure : closures) all = joined(all, closure.captures);
  std::size_t first_own = 0;
  for (Closure& closure : closures) {
    const std::size_t own = closure.captures.size();
    const std::size_t arguments = closure.graph->inputs().size() - own;
    if (own < all.size()) {
      const Types types = joined(part(closure.graph->input_types(), 0, arguments), types_of(all));
      closure.graph = trace(types, [&](const Arrays& inputs) {
                        return replay(*closure.graph, joined(part(inputs, 0, arguments),
                                                             part(inputs, arguments + first_own, own)));
                      }).graph;
    }
    closure.captures = all;
    first_own += own;
  }
  return all;
}

Array constant_of(const Node& node) {
  const Type type = kConstant.infer(node.attributes, {}).front();
  const Attribute* value = node.attributes.find("value");
  if (const auto* number = std::get_if<double>(value)) return make_array(type, Literal(*number));
  if (const auto* number = std::get_if<std::int64_t>(value)) return make_array(type, Literal(*number));
  return make_array(type, Stored{node.attributes.blob("value").data, &host_device()});
}

Arrays replay(const Graph& graph, const Arrays& inputs, NodeRule rule) {
  std::vector<std::size_t> reads_left(graph.value_count());
  for (const Node& node : graph.nodes()) {
    for (const ValueId value : node.inputs) ++reads_left[value];
  }
  for (const ValueId value : graph.outputs()) ++reads_left[value];

  Arrays values(graph.value_count());
  const auto write = [&](const ValueIds& ids, Arrays arrays) {
    for (std::size_t i = 0; i < ids.size(); ++i) values[ids[i]] = std::move(arrays[i]);
  };
  // The last read lets go of a value, so that an eager replay holds no more memory than the function did.
  const auto read = [&](const ValueIds& ids) {
    Arrays arrays;
    arrays.reserve(ids.size());
    for (const ValueId id : ids) arrays.push_back(--reads_left[id] == 0 ? std::move(values[id]) : values[id]);
    return arrays;
  };
  write(graph.inputs(), inputs);
  for (const Node& node : graph.nodes()) {
    const NamedScope scope(node.annotation.scope);
    const ExactDevice device(node.annotation.device);
    write(node.outputs, node.op == kConstantOp ? Arrays{constant_of(node)} : rule(node, read(node.inputs)));
  }
  return read(graph.outputs());
}

Arrays replay(const Graph& graph, const Arrays& inputs) {
  return replay(graph, inputs, [](const Node& node, const Arrays& operands) {
    return apply_op(find_op(node.op), node.attributes, operands);
  });
}

Arrays apply_if_defined(const Node& node, const Arrays& inputs) {
  return std::ranges::all_of(inputs, &Array::defined) ? apply_op(find_op(node.op), node.attributes, inputs)
                                                      : Arrays(node.outputs.size());
}

GraphPtr rewrite(const Graph& graph, NodeRule rule) {
  return trace(graph.input_types(), [&](const Arrays& inputs) { return replay(graph, inputs, rule); }).graph;
}

Attributes rewrite_nested(const Attributes& attributes, NodeRule rule) {
  Attributes rewritten = attributes;
  for (const auto& [name, value] : attributes) {
    if (const auto* graph = std::get_if<GraphPtr>(&value))
      rewritten = rewritten.with(name, rewrite(**graph, rule));
  }
  return rewritten;
}

}  // namespace detail

NamedScope::NamedScope(const std::string& name) {
  if (!detail::is_tracing()) return;
  std::string& scope = detail::innermost->annotation.scope;
  outer_ = scope;
  scope += scope.empty() || name.empty() ? name : "/" + name;
}

NamedScope::~NamedScope() {
  if (detail::is_tracing()) detail::innermost->annotation.scope = std::move(outer_);
}

}  // namespace shoal
