#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "graph/attributes.h"
#include "graph/type.h"

namespace shoal::detail {

/// The index of a value in its graph.
using ValueId = std::size_t;
using ValueIds = std::vector<ValueId>;

/// What a node carries through every transform without changing its meaning.
struct Annotation {
  /// The device that was asked for; empty leaves it open.
  std::string device;
  /// Nested names, as in "block0/attention".
  std::string scope;
};

struct Node {
  std::string op;
  Attributes attributes{};
  ValueIds inputs{};
  ValueIds outputs{};
  Annotation annotation{};
};

/// A function in SSA form. Nodes come after the nodes they read, and ops with effects run in node order.
/// A nested graph, such as a loop's body, is an attribute and reads nothing but its own inputs.
class Graph {
 public:
  ValueId add_input(Type type);
  /// Gives `node` new outputs of `types`, and returns them.
  ValueIds add_node(Node node, const Types& types);
  void set_outputs(ValueIds outputs) { outputs_ = std::move(outputs); }

  [[nodiscard]] const ValueIds& inputs() const { return inputs_; }
  [[nodiscard]] const ValueIds& outputs() const { return outputs_; }
  [[nodiscard]] const std::vector<Node>& nodes() const { return nodes_; }
  [[nodiscard]] std::size_t value_count() const { return types_.size(); }
  [[nodiscard]] const Type& type(ValueId value) const { return types_[value]; }
  [[nodiscard]] Types types(const ValueIds& values) const;
  [[nodiscard]] Types input_types() const { return types(inputs_); }
  [[nodiscard]] Types output_types() const { return types(outputs_); }

 private:
  Types types_;
  ValueIds inputs_;
  ValueIds outputs_;
  std::vector<Node> nodes_;
};

/// The graphs among a node's attributes.
std::vector<GraphPtr> nested_graphs(const Attributes& attributes);

/// The output types of an op, by its name. It throws for an unknown op or inputs that the op refuses.
using TypeRule = std::function<Types(const Node& node, const Types& inputs)>;

/// Throws unless every value is defined before it is used and has the type that `rule` gives, in nested
/// graphs too.
void verify(const Graph& graph, const TypeRule& rule);

/// One line per node, for people.
std::string to_string(const Graph& graph);
/// "{axis=1, reverse=true}" without the nested graphs, or nothing.
std::string to_string(const Attributes& attributes);

}  // namespace shoal::detail
