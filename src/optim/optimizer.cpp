// What all optimizers share: the view that a rule gets of the parameters, chaining and clipping.

#include "ops/optimizer.h"

#include <cstddef>
#include <string>
#include <utility>

#include "base/fail.h"
#include "optim/checks.h"
#include "shoal/manipulation.h"
#include "shoal/math.h"
#include "shoal/optim.h"

namespace shoal::optim {
namespace {

Array widened(const Array& x) {
  const DType dtype = promote_types(x.dtype(), DType::f32);
  return dtype == x.dtype() && !x.weakly_typed() ? x : astype(x, dtype);
}

NamedArrays floating_leaves(const NamedArrays& params) {
  NamedArrays floating;
  for (const auto& [path, param] : params) {
    if (param.defined() && is_floating(param.dtype())) floating.emplace(path, widened(param));
  }
  return floating;
}

/// For each parameter, the entry of `values` under its path, in the parameter's dtype.
NamedArrays matching(const NamedArrays& params, const NamedArrays& values, std::string_view what) {
  NamedArrays matched;
  for (const auto& [path, param] : params) {
    const auto found = values.find(path);
    if (found == values.end() || found->second.shape() != param.shape()) {
      detail::fail(
          "Optimizer::update: the parameter \"{}\" has shape {}, but its {} {}. Give one of that shape.",
          path, to_string(param.shape()), what,
          found == values.end() ? "is missing" : "has shape " + to_string(found->second.shape()));
    }
    const Array& value = found->second;
    matched.emplace(path, value.dtype() == param.dtype() ? value : astype(value, param.dtype()));
  }
  return matched;
}

Optimizer stateless(std::function<NamedArrays(const NamedArrays&)> transform) {
  return {[](const NamedArrays& /*params*/) { return State{}; },
          [transform = std::move(transform)](const NamedArrays& grads, const State& /*state*/,
                                             const NamedArrays& /*params*/) {
            return std::pair{transform(grads), State{}};
          }};
}

// A chain keeps the state of stage i under names that start with "i.".

std::string stage_prefix(std::size_t stage) { return std::to_string(stage) + '.'; }

void put_stage(State& whole, std::size_t stage, const State& part) {
  for (const auto& [name, value] : part) whole.emplace(stage_prefix(stage) + name, value);
}

State take_stage(const State& whole, std::size_t stage) {
  const std::string prefix = stage_prefix(stage);
  State part;
  for (const auto& [name, value] : whole) {
    if (name.starts_with(prefix)) part.emplace(name.substr(prefix.size()), value);
  }
  return part;
}

}  // namespace

State Optimizer::init(const NamedArrays& params) const { return init_(floating_leaves(params)); }

std::pair<NamedArrays, State> Optimizer::update(const NamedArrays& grads, const State& state,
                                                const NamedArrays& params) const {
  for (const auto& [path, grad] : grads) {
    if (!params.contains(path)) {
      detail::fail("Optimizer::update: the gradient \"{}\" has no parameter. Pass trees of one structure.",
                   path);
    }
  }
  const NamedArrays floating = floating_leaves(params);
  auto [given, next] = update_(matching(floating, grads, "gradient"), state, floating);
  NamedArrays updates = matching(floating, given, "update");
  for (const auto& [path, param] : params) {
    if (!updates.contains(path)) updates.emplace(path, param.defined() ? zeros_like(param) : param);
  }
  return {std::move(updates), std::move(next)};
}

Array apply_updates(const Array& param, const Array& update) {
  const Array next = param + update;
  return next.dtype() == param.dtype() ? next : astype(next, param.dtype());
}

Optimizer chain(std::vector<Optimizer> stages) {
  auto init = [stages](const NamedArrays& params) {
    State state;
    for (std::size_t i = 0; i < stages.size(); ++i) put_stage(state, i, stages[i].init(params));
    return state;
  };
  auto update = [stages = std::move(stages)](const NamedArrays& grads, const State& state,
                                             const NamedArrays& params) {
    NamedArrays updates = grads;
    State next;
    for (std::size_t i = 0; i < stages.size(); ++i) {
      auto [output, part] = stages[i].update(updates, take_stage(state, i), params);
      updates = std::move(output);
      put_stage(next, i, part);
    }
    return std::pair{std::move(updates), std::move(next)};
  };
  return {std::move(init), std::move(update)};
}

Array global_norm(const Arrays& leaves) {
  Array total = zeros({});
  for (const Array& leaf : leaves) total = total + detail::sum_of_squares(widened(leaf));
  return sqrt(total);
}

Optimizer clip(double max_delta) {
  check_positive("clip", "max_delta", max_delta);
  return stateless([max_delta](const NamedArrays& grads) {
    return tree_map([&](const Array& grad) { return shoal::clip(grad, -max_delta, max_delta); }, grads);
  });
}

Optimizer clip_by_global_norm(double max_norm) {
  check_positive("clip_by_global_norm", "max_norm", max_norm);
  return stateless([max_norm](const NamedArrays& grads) {
    const Array factor = max_norm / maximum(global_norm(grads), max_norm);
    return tree_map([&](const Array& grad) { return grad * factor; }, grads);
  });
}

}  // namespace shoal::optim
