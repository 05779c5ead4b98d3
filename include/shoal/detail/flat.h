#pragma once

// The bridge between typed trees and the engine, which works on flat vectors of arrays.

#include <any>
#include <cstddef>
#include <functional>
#include <string>
#include <tuple>
#include <type_traits>
#include <typeinfo>
#include <utility>
#include <vector>

#include "shoal/tree.h"

namespace shoal::detail {

using FlatFunction = std::function<Arrays(const Arrays&)>;

struct FlatArguments {
  Arrays leaves;
  std::string structure;
  /// How many leaves each argument has.
  std::vector<std::size_t> counts;
  /// Tells apart C++ types of one structure, such as a pair and a tuple.
  const std::type_info* types;
};

/// A result's leaves, and a tree of the result's type to put them in.
struct FlatResult {
  Arrays leaves;
  std::any skeleton;
};
using TreeFunction = std::function<FlatResult(const Arrays&)>;

template <class... Arguments>
FlatArguments flatten_arguments(const Arguments&... arguments) {
  StructureVisitor visitor;
  std::vector<std::size_t> counts;
  [[maybe_unused]] const auto add = [&](const auto& argument) {
    const std::size_t before = visitor.leaves.size();
    walk(argument, visitor);
    visitor.structure.push_back(';');
    counts.push_back(visitor.leaves.size() - before);
  };
  (add(arguments), ...);
  return {std::move(visitor.leaves), std::move(visitor.structure), std::move(counts),
          &typeid(void(const Arguments&...))};
}

template <class Function, class... Arguments>
using ResultOf = std::decay_t<std::invoke_result_t<const Function&, const Arguments&...>>;

/// Calls `function` on arguments built like `arguments` from `leaves`.
template <class Function, class... Arguments>
auto call_with_leaves(const Function& function, const Arrays& leaves, const Arguments&... arguments) {
  const auto rebuilt = tree_unflatten(std::tuple<Arguments...>(arguments...), leaves);
  return std::apply(function, rebuilt);
}

/// `function` on flat arguments. The result refers to what is passed here.
template <class Function, class... Arguments>
TreeFunction flatten_function(const Function& function, const Arguments&... arguments) {
  return [&](const Arrays& leaves) {
    auto result = call_with_leaves(function, leaves, arguments...);
    Arrays outputs = tree_leaves(result);
    return FlatResult{std::move(outputs), std::move(result)};
  };
}

template <class Result>
Result unflatten_result(FlatResult result) {
  return tree_unflatten(std::any_cast<Result>(std::move(result.skeleton)), std::move(result.leaves));
}

/// Wraps `function` in a transform that keeps its signature. `engine` maps (FlatArguments, TreeFunction)
/// to a FlatResult.
template <class Function, class Engine>
class Transformed {
 public:
  Transformed(Function function, Engine engine)
      : function_(std::move(function)), engine_(std::move(engine)) {}

  template <class... Arguments>
  auto operator()(const Arguments&... arguments) const {
    return unflatten_result<ResultOf<Function, Arguments...>>(
        engine_(flatten_arguments(arguments...), flatten_function(function_, arguments...)));
  }

  /// How many times the function was compiled: once per signature.
  [[nodiscard]] std::size_t compile_count() const { return compile_reasons().size(); }

  /// Why each compilation was needed, oldest first.
  [[nodiscard]] std::vector<std::string> compile_reasons() const { return engine_.compile_reasons(); }

  /// The lowered program for these arguments, as text for people.
  template <class... Arguments>
  [[nodiscard]] std::string program_text(const Arguments&... arguments) const {
    return engine_.program_text(flatten_arguments(arguments...), flatten_function(function_, arguments...));
  }

 private:
  Function function_;
  Engine engine_;
};

}  // namespace shoal::detail
