#pragma once

// Loops and branches that stay in the compiled program.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "shoal/detail/flat.h"

namespace shoal {

struct ScanOptions {
  /// The number of steps; needed only when `xs` has no leaves.
  std::optional<std::int64_t> length{};
  /// Goes from the last row to the first. Each output still lands in its input's row.
  bool reverse = false;
};

namespace detail {

/// The arguments are the carry and the rows; the result is the carry, then the outputs.
FlatResult scan(const FlatArguments& arguments, const TreeFunction& body, const ScanOptions& options);
FlatResult cond(const Array& predicate, const Arrays& operands, const TreeFunction& if_true,
                const TreeFunction& if_false);
/// `condition` gives one leaf.
Arrays while_loop(const FlatFunction& condition, const FlatFunction& body, Arrays carry);

}  // namespace detail

/// Runs `body(carry, x)`, which returns `std::pair{carry, y}`, over the first axis of `xs`. Gives the last
/// carry and the stacked ys. The carry keeps its structure, dtypes and shapes.
template <class Body, class Carry, class Xs>
auto scan(const Body& body, const Carry& initial, const Xs& xs, const ScanOptions& options = {}) {
  const std::string structure = detail::describe(initial).structure;
  const auto checked = [&](const Carry& carry, const Xs& x) {
    auto result = body(carry, x);
    detail::check_same_structure("scan", structure, detail::describe(result.first).structure);
    return result;
  };
  return detail::unflatten_result<detail::ResultOf<Body, Carry, Xs>>(detail::scan(
      detail::flatten_arguments(initial, xs), detail::flatten_function(checked, initial, xs), options));
}

/// `carry = body(carry)` for as long as the scalar `condition(carry)` holds. The carry keeps its structure,
/// dtypes and shapes. It has no gradient, since the number of steps is not known in advance: `scan` has.
template <class Condition, class Body, class Carry>
Carry while_loop(const Condition& condition, const Body& body, const Carry& initial) {
  const detail::StructureVisitor first = detail::describe(initial);
  const auto holds = [&](const Arrays& leaves) { return Arrays{condition(tree_unflatten(initial, leaves))}; };
  const auto step = [&](const Arrays& leaves) {
    return detail::leaves_like("while_loop", first.structure, Carry(body(tree_unflatten(initial, leaves))));
  };
  return tree_unflatten(initial, detail::while_loop(holds, step, first.leaves));
}

/// Runs one branch on `operands`, chosen by a scalar. Both return the same structure, dtypes and shapes.
/// Where vmap maps the predicate, both branches run and the results are selected.
template <class IfTrue, class IfFalse, class... Operands>
auto cond(const Array& predicate, const IfTrue& if_true, const IfFalse& if_false,
          const Operands&... operands) {
  using Result = detail::ResultOf<IfTrue, Operands...>;
  std::optional<std::string> structure;
  const auto checked = [&](const auto& branch) {
    return [&](const Operands&... arguments) {
      Result result = branch(arguments...);
      const std::string own = detail::describe(result).structure;
      if (structure) detail::check_same_structure("cond", *structure, own);
      structure = own;
      return result;
    };
  };
  return detail::unflatten_result<Result>(
      detail::cond(predicate, detail::flatten_arguments(operands...).leaves,
                   detail::flatten_function(checked(if_true), operands...),
                   detail::flatten_function(checked(if_false), operands...)));
}

}  // namespace shoal
