// The update rules. Each treats every parameter alike and by itself.

#include <cmath>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "base/fail.h"
#include "ops/optimizer.h"
#include "optim/checks.h"
#include "shoal/manipulation.h"
#include "shoal/math.h"
#include "shoal/optim.h"

namespace shoal::optim {
namespace {

/// State that a rule keeps per parameter: its name, and the value that its elements start at.
using Slots = std::vector<std::pair<std::string, double>>;

struct Leaf {
  std::string path;
  Array param, grad;
  NamedArrays slots{};
};

/// Gives a leaf's update, and assigns its slots.
using LeafRule = std::function<Array(Leaf& leaf)>;
/// Works out the scalars that all leaves share in a step. `count` is the number of updates before it.
using StepRule = std::function<LeafRule(const Array& count, const Array& rate)>;

std::string slot_key(const std::string& slot, const std::string& path) {
  return path.empty() ? slot : slot + '.' + path;
}

Array read_state(const State& state, const std::string& key, const Shape& shape) {
  const auto found = state.find(key);
  if (found == state.end() || found->second.shape() != shape) {
    detail::fail(
        "Optimizer::update: the state has no \"{}\" of shape {}. Pass the state that this optimizer's init "
        "gave for these parameters.",
        key, to_string(shape));
  }
  return found->second;
}

Optimizer leafwise(Schedule learning_rate, const Slots& slots, StepRule step_rule) {
  auto init = [slots](const NamedArrays& params) {
    State state{{"count", zeros({}, DType::i32)}};
    for (const auto& [path, param] : params) {
      for (const auto& [slot, start] : slots) {
        state.emplace(slot_key(slot, path), full(param.shape(), start, param.dtype()));
      }
    }
    return state;
  };
  auto update = [slots, learning_rate = std::move(learning_rate), step_rule = std::move(step_rule)](
                    const NamedArrays& grads, const State& state, const NamedArrays& params) {
    const Array count = read_state(state, "count", {});
    const LeafRule rule = step_rule(count, learning_rate(count));
    NamedArrays updates;
    State next{{"count", count + 1}};
    for (const auto& [path, param] : params) {
      Leaf leaf{.path = path, .param = param, .grad = grads.at(path)};
      for (const auto& [slot, start] : slots) {
        leaf.slots.emplace(slot, read_state(state, slot_key(slot, path), param.shape()));
      }
      updates.emplace(path, rule(leaf));
      for (const auto& [slot, value] : leaf.slots) next.emplace(slot_key(slot, path), value);
    }
    return std::pair{std::move(updates), std::move(next)};
  };
  return {std::move(init), std::move(update)};
}

Slots with_trace(Slots slots, double momentum) {
  if (momentum > 0) slots.emplace_back("trace", 0);
  return slots;
}

Array accelerate(Leaf& leaf, const Array& direction, double momentum, bool nesterov) {
  if (momentum == 0) return direction;
  Array& trace = leaf.slots.at("trace");
  trace = direction + momentum * trace;
  return nesterov ? direction + momentum * trace : trace;
}

/// 1 - decay^updates, without the cancellation that costs the plain form half its digits at first.
Array bias_correction(double decay, const Array& count) {
  return decay == 0 ? ones({}) : -expm1(astype(count + 1, DType::f32) * std::log(decay));
}

Optimizer adam_with_decay(std::string_view name, Schedule learning_rate, const AdamwOptions& options) {
  check_decay(name, "b1", options.b1);
  check_decay(name, "b2", options.b2);
  check_not_negative(name, "eps", options.eps);
  check_not_negative(name, "weight_decay", options.weight_decay);
  const auto step_rule = [options](const Array& count, const Array& rate) {
    return [options, step_size = -rate / bias_correction(options.b1, count),
            square_scale = 1 / bias_correction(options.b2, count), decay = rate * -options.weight_decay,
            no_decay = zeros({})](Leaf& leaf) {
      Array& average = leaf.slots.at("mean");
      Array& squares = leaf.slots.at("square");
      average = detail::moving_average(average, leaf.grad, options.b1);
      squares = detail::moving_square(squares, leaf.grad, options.b2);
      const bool decays = !options.mask || options.mask(leaf.path, leaf.param);
      return detail::adam_step(average, squares, leaf.param, step_size, square_scale, options.eps,
                               decays ? decay : no_decay);
    };
  };
  return leafwise(std::move(learning_rate), {{"mean", 0}, {"square", 0}}, step_rule);
}

}  // namespace

Optimizer sgd(Schedule learning_rate, const SgdOptions& options) {
  check_decay("sgd", "momentum", options.momentum);
  const auto step_rule = [options](const Array& /*count*/, const Array& rate) {
    return [options, step_size = -rate](Leaf& leaf) {
      return step_size * accelerate(leaf, leaf.grad, options.momentum, options.nesterov);
    };
  };
  return leafwise(std::move(learning_rate), with_trace({}, options.momentum), step_rule);
}

Optimizer adagrad(Schedule learning_rate, const AdagradOptions& options) {
  check_not_negative("adagrad", "initial_accumulator_value", options.initial_accumulator_value);
  check_not_negative("adagrad", "eps", options.eps);
  const auto step_rule = [options](const Array& /*count*/, const Array& rate) {
    return [options, step_size = -rate](Leaf& leaf) {
      Array& squares = leaf.slots.at("sum_of_squares");
      squares = squares + square(leaf.grad);
      return step_size * leaf.grad * where(squares > 0, rsqrt(squares + options.eps), 0.0);
    };
  };
  return leafwise(std::move(learning_rate), {{"sum_of_squares", options.initial_accumulator_value}},
                  step_rule);
}

Optimizer rmsprop(Schedule learning_rate, const RmspropOptions& options) {
  check_decay("rmsprop", "decay", options.decay);
  check_decay("rmsprop", "momentum", options.momentum);
  check_not_negative("rmsprop", "eps", options.eps);
  check_not_negative("rmsprop", "initial_scale", options.initial_scale);
  const auto step_rule = [options](const Array& /*count*/, const Array& rate) {
    return [options, step_size = -rate](Leaf& leaf) {
      Array& squares = leaf.slots.at("square");
      squares = detail::moving_square(squares, leaf.grad, options.decay);
      Array spread = squares;
      if (options.centered) {
        Array& average = leaf.slots.at("mean");
        average = detail::moving_average(average, leaf.grad, options.decay);
        // Under a steady gradient, rounding can take the difference below zero.
        spread = maximum(squares - square(average), 0.0);
      }
      const Array scale =
          options.eps_in_sqrt ? rsqrt(spread + options.eps) : 1 / (sqrt(spread) + options.eps);
      return accelerate(leaf, step_size * leaf.grad * scale, options.momentum, options.nesterov);
    };
  };
  Slots slots{{"square", options.initial_scale}};
  if (options.centered) slots.emplace_back("mean", 0);
  return leafwise(std::move(learning_rate), with_trace(std::move(slots), options.momentum), step_rule);
}

Optimizer adam(Schedule learning_rate, const AdamOptions& options) {
  return adam_with_decay("adam", std::move(learning_rate),
                         {.b1 = options.b1, .b2 = options.b2, .eps = options.eps, .weight_decay = 0});
}

Optimizer adamw(Schedule learning_rate, const AdamwOptions& options) {
  return adam_with_decay("adamw", std::move(learning_rate), options);
}

Mask matrices_only() {
  return [](const std::string& /*path*/, const Array& param) { return param.ndim() >= 2; };
}

}  // namespace shoal::optim
