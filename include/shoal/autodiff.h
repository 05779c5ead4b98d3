#pragma once

// Reverse-mode differentiation. Gradients have the type of what they are taken for; its integer and
// boolean leaves get zeros.

#include <any>
#include <functional>
#include <optional>
#include <string>
#include <tuple>
#include <utility>

#include "shoal/detail/flat.h"

namespace shoal {

namespace detail {

struct FlatVjp {
  FlatResult result;
  FlatFunction pullback;
};
FlatVjp vjp(const Arrays& primals, const TreeFunction& function);

struct FlatValueAndGrad {
  FlatResult value;
  Arrays gradients;
};
/// Differentiates the first leaf of the result.
FlatValueAndGrad value_and_grad(const Arrays& primals, const TreeFunction& function);

struct Remat {
  FlatResult operator()(const FlatArguments& arguments, const TreeFunction& function) const;
};

/// `forward` returns the outputs, then the residuals; `backward` takes the residuals, then the cotangents.
FlatResult custom_vjp(const Arrays& arguments, const TreeFunction& primal, const FlatFunction& forward,
                      const FlatFunction& backward);

}  // namespace detail

/// Gives {value, gradient} for the first argument; put several in a tuple or a struct. `function` returns a
/// floating-point scalar, or `std::pair{scalar, auxiliary tree}`, and the value is all that it returned.
template <class Function>
auto value_and_grad(Function function) {
  return [function = std::move(function)]<class First, class... Rest>(const First& first,
                                                                      const Rest&... rest) {
    const auto of_first = [&](const First& argument) { return function(argument, rest...); };
    auto [value, gradients] =
        detail::value_and_grad(tree_leaves(first), detail::flatten_function(of_first, first));
    return std::pair{detail::unflatten_result<detail::ResultOf<Function, First, Rest...>>(std::move(value)),
                     tree_unflatten(first, std::move(gradients))};
  };
}

/// Gives the gradient for the first argument, or {gradient, auxiliary} if `function` returns a pair.
template <class Function>
auto grad(Function function) {
  return [both = value_and_grad(std::move(function))](const auto&... arguments) {
    auto [value, gradient] = both(arguments...);
    if constexpr (detail::kIs<decltype(value), std::pair>) {
      return std::pair{std::move(gradient), std::move(value.second)};
    } else {
      return gradient;
    }
  };
}

/// Gives {function(primals...), pullback}. The pullback maps a cotangent of the result to a tuple with one
/// cotangent per primal, and can be called many times.
template <class Function, class... Primals>
auto vjp(const Function& function, const Primals&... primals) {
  using Result = detail::ResultOf<Function, Primals...>;
  const std::tuple<Primals...> like(primals...);
  detail::FlatVjp flat = detail::vjp(tree_leaves(like), detail::flatten_function(function, primals...));
  auto pullback = [like, pullback = std::move(flat.pullback)](const Result& cotangent) {
    return tree_unflatten(like, pullback(tree_leaves(cotangent)));
  };
  return std::pair{detail::unflatten_result<Result>(std::move(flat.result)), std::move(pullback)};
}

/// `function`, whose intermediate values are computed again in the backward pass instead of being kept.
template <class Function>
auto remat(Function function) {
  return detail::Transformed(std::move(function), detail::Remat{});
}

/// `primal` with a gradient rule of your own. `forward(arguments...)` returns `std::pair{result, residuals}`.
/// `backward(residuals, cotangent)` returns a tuple with one cotangent per argument, or just the cotangent
/// if there is one argument. Pass whatever needs a gradient as an argument, not by capture.
template <class Primal, class Forward, class Backward>
auto custom_vjp(Primal primal, Forward forward, Backward backward) {
  return [=]<class... Arguments>(const Arguments&... arguments) {
    std::optional<detail::ResultOf<Forward, Arguments...>> like;
    const auto flat_forward = [&](const Arrays& leaves) {
      return tree_leaves(like.emplace(detail::call_with_leaves(forward, leaves, arguments...)));
    };
    const auto flat_backward = [&](const Arrays& leaves) {
      const auto [residuals, cotangent] = tree_unflatten(std::pair{like->second, like->first}, leaves);
      return tree_leaves(backward(residuals, cotangent));
    };
    return detail::unflatten_result<detail::ResultOf<Primal, Arguments...>>(
        detail::custom_vjp(detail::flatten_arguments(arguments...).leaves,
                           detail::flatten_function(primal, arguments...), flat_forward, flat_backward));
  };
}

}  // namespace shoal
