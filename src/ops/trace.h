#pragma once

// Recording ops into a graph, and playing a graph back through the dispatch point.

#include <string>
#include <string_view>
#include <vector>

#include "base/function_ref.h"
#include "ops/op.h"

namespace shoal::detail {

class Trace;

/// The op that stands for an array whose values are known. Its "value" is a number or a blob.
inline constexpr std::string_view kConstantOp = "constant";

/// A graph whose inputs are a function's arguments, followed by the tracers of enclosing traces that it used.
struct Closure {
  GraphPtr graph;
  Arrays captures;
};

/// Calls `function` on tracers of `types` and records what it does.
Closure trace(const Types& types, FunctionRef<Arrays(const Arrays&)> function);

/// Makes every graph take the captures of all, and returns those.
Arrays share_captures(std::vector<Closure>& closures);

using NodeRule = FunctionRef<Arrays(const Node& node, const Arrays& inputs)>;

/// Calls `rule` for each node in order, constants aside, and returns the graph's outputs.
Arrays replay(const Graph& graph, const Arrays& inputs, NodeRule rule);
/// Applies each node's op.
Arrays replay(const Graph& graph, const Arrays& inputs);
/// The graph that `replay` records.
GraphPtr rewrite(const Graph& graph, NodeRule rule);
/// `attributes` with each of their graphs rewritten.
Attributes rewrite_nested(const Attributes& attributes, NodeRule rule);

/// The node's op, or `Array()` for each output if an input is that. It replays what some inputs alone decide.
Arrays apply_if_defined(const Node& node, const Arrays& inputs);

Array constant_of(const Node& node);

bool is_tracing();
/// A number that no other trace has, or 0.
std::uint64_t current_trace();
Arrays record(const Op& op, const Attributes& attributes, const Arrays& inputs, const Types& outputs);
/// Throws if `x` is a tracer whose trace is not open on this thread.
void check_not_leaked(const Array& x);

/// While it lives, this thread runs ops at once.
class PauseTracing {
 public:
  PauseTracing();
  PauseTracing(const PauseTracing&) = delete;
  PauseTracing& operator=(const PauseTracing&) = delete;
  ~PauseTracing();

 private:
  Trace* paused_;
};

}  // namespace shoal::detail
