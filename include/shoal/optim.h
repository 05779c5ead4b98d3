#pragma once

// Optimizers and learning-rate schedules, with optax's names, defaults and numbers.

#include <cstdint>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "shoal/array.h"
#include "shoal/tree.h"

namespace shoal::optim {

/// A number that depends on the step. The first update uses step 0.
class Schedule {
 public:
  /// A constant.
  Schedule(double value);
  /// `function` maps an f32 scalar to a scalar, with ops.
  explicit Schedule(std::function<Array(const Array& step)> function) : function_(std::move(function)) {}

  /// An f32 scalar.
  Array operator()(const Array& step) const;

 private:
  std::function<Array(const Array&)> function_;
};

Schedule constant_schedule(double value);
/// Stays at `init_value` until `transition_begin`, and at `end_value` after the transition.
Schedule linear_schedule(double init_value, double end_value, std::int64_t transition_steps,
                         std::int64_t transition_begin = 0);
/// Falls along half a cosine wave, raised to `exponent`, to `alpha * init_value`.
Schedule cosine_decay_schedule(double init_value, std::int64_t decay_steps, double alpha = 0,
                               double exponent = 1);
/// A linear rise, then a cosine decay. `decay_steps` includes the warm-up.
Schedule warmup_cosine_decay_schedule(double init_value, double peak_value, std::int64_t warmup_steps,
                                      std::int64_t decay_steps, double end_value = 0, double exponent = 1);

struct ExponentialDecayOptions {
  std::int64_t transition_begin = 0;
  /// Changes only at whole multiples of `transition_steps`.
  bool staircase = false;
};
/// init_value * decay_rate ^ (step / transition_steps).
Schedule exponential_decay(double init_value, std::int64_t transition_steps, double decay_rate,
                           const ExponentialDecayOptions& options = {});

/// Keyed by names built on the parameters' paths, such as "mean.layers.0.weight". Checkpoints store these.
using State = NamedArrays;

/// Turns gradients into updates. It is immutable: all that changes is in the State.
///
/// State and updates are at least f32. Integer and boolean leaves have no state, and get updates of zero.
class Optimizer {
 public:
  using Init = std::function<State(const NamedArrays& params)>;
  using Update = std::function<std::pair<NamedArrays, State>(const NamedArrays& grads, const State& state,
                                                             const NamedArrays& params)>;

  /// A rule of your own. It sees the floating-point leaves by path, and gives an update for each.
  Optimizer(Init init, Update update) : init_(std::move(init)), update_(std::move(update)) {}

  [[nodiscard]] State init(const NamedArrays& params) const;
  template <class Tree>
  [[nodiscard]] State init(const Tree& params) const {
    return init(tree_to_named(params));
  }

  /// Gives the updates, to be added to the parameters, and the next state. It can be traced.
  [[nodiscard]] std::pair<NamedArrays, State> update(const NamedArrays& grads, const State& state,
                                                     const NamedArrays& params) const;
  template <class Tree>
  [[nodiscard]] std::pair<Tree, State> update(const Tree& grads, const State& state,
                                              const Tree& params) const {
    auto [updates, next] = update(tree_to_named(grads), state, tree_to_named(params));
    Arrays leaves;
    for (const std::string& path : tree_paths(params)) leaves.push_back(updates.at(path));
    return {tree_unflatten(params, std::move(leaves)), std::move(next)};
  }

 private:
  Init init_;
  Update update_;
};

/// The sum, in the parameter's dtype.
Array apply_updates(const Array& param, const Array& update);
template <class Tree>
Tree apply_updates(const Tree& params, const Tree& updates) {
  return tree_map([](const Array& param, const Array& update) { return apply_updates(param, update); },
                  params, updates);
}

/// Each stage takes the updates of the one before it as its gradients.
Optimizer chain(std::vector<Optimizer> stages);

/// Limits every element to [-max_delta, max_delta].
Optimizer clip(double max_delta);
/// Scales all gradients by one factor, so that their joint L2 norm is at most `max_norm`.
Optimizer clip_by_global_norm(double max_norm);

/// The L2 norm of all leaves together.
Array global_norm(const Arrays& leaves);
template <class Tree>
Array global_norm(const Tree& tree) {
  return global_norm(tree_leaves(tree));
}

struct SgdOptions {
  double momentum = 0;
  bool nesterov = false;
};
Optimizer sgd(Schedule learning_rate, const SgdOptions& options = {});

struct AdagradOptions {
  double initial_accumulator_value = 0.1;
  double eps = 1e-7;
};
Optimizer adagrad(Schedule learning_rate, const AdagradOptions& options = {});

struct RmspropOptions {
  double decay = 0.9;
  double eps = 1e-8;
  double initial_scale = 0;
  bool eps_in_sqrt = true;
  /// Divides by the gradient's standard deviation rather than by its root mean square.
  bool centered = false;
  double momentum = 0;
  bool nesterov = false;
};
Optimizer rmsprop(Schedule learning_rate, const RmspropOptions& options = {});

struct AdamOptions {
  double b1 = 0.9;
  double b2 = 0.999;
  double eps = 1e-8;
};
Optimizer adam(Schedule learning_rate, const AdamOptions& options = {});

/// Chooses parameters by path and shape.
using Mask = std::function<bool(const std::string& path, const Array& param)>;
/// Those with two or more axes, which leaves out biases and the scales of norms.
Mask matrices_only();

struct AdamwOptions {
  double b1 = 0.9;
  double b2 = 0.999;
  double eps = 1e-8;
  /// Each step takes learning rate * weight_decay of a parameter away.
  double weight_decay = 1e-4;
  /// The parameters that decay. All of them when empty.
  Mask mask{};
};
Optimizer adamw(Schedule learning_rate, const AdamwOptions& options = {});

}  // namespace shoal::optim
