#pragma once

// What the matchers behind `with_idioms_as_ops` share.

#include <functional>
#include <optional>
#include <string_view>
#include <vector>

#include "ops/op.h"

namespace shoal::detail {

/// Finds the nodes around a value.
class GraphIndex {
 public:
  explicit GraphIndex(const Graph& graph);

  [[nodiscard]] const Type& type(ValueId value) const { return graph_.type(value); }
  [[nodiscard]] const Shape& shape(ValueId value) const { return graph_.type(value).shape; }
  /// Null for an input.
  [[nodiscard]] const Node* producer(ValueId value) const { return producers_[value]; }
  /// Null unless that is its op.
  [[nodiscard]] const Node* producer(ValueId value, std::string_view op) const;
  [[nodiscard]] const std::vector<const Node*>& readers(ValueId value) const { return readers_[value]; }

  /// What `value` is made from by a chain of `ops`, each of which has one input.
  [[nodiscard]] ValueId before(ValueId value, std::initializer_list<std::string_view> ops) const;
  /// The number that all its elements are, if constants alone decide that.
  [[nodiscard]] std::optional<double> number(ValueId value) const;

 private:
  const Graph& graph_;
  std::vector<const Node*> producers_;
  std::vector<std::vector<const Node*>> readers_;
  std::vector<std::optional<double>> numbers_;
};

/// Another way to compute `result`.
struct Idiom {
  ValueId result;
  ValueIds operands;
  std::function<Array(const Arrays& operands)> compute;
};

// Each looks around one node, which the idiom cannot do without.
/// Around a tanh, an erf, an erfc or a sigmoid.
std::optional<Idiom> match_activation(const GraphIndex& index, const Node& anchor);
/// Around a square root.
std::optional<Idiom> match_norm(const GraphIndex& index, const Node& anchor);
/// Around the division of a softmax.
std::optional<Idiom> match_attention(const GraphIndex& index, const Node& anchor);

}  // namespace shoal::detail
