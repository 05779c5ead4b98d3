#include "shoal/optim.h"

#include <cstddef>
#include <cstdint>
#include <fstream>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include <gtest/gtest.h>
#include <nlohmann/json.hpp>

#include "shoal/core.h"
#include "support/checks.h"

namespace shoal::optim {
namespace {

using nlohmann::json;
using test::all_close;
using test::throws;

std::vector<json> recorded(const std::string& kind) {
  const json file = json::parse(std::ifstream("reference/optimizers.json"));
  std::vector<json> cases;
  for (const json& entry : file.at("cases")) {
    if (entry.at("kind") == kind) cases.push_back(entry);
  }
  return cases;
}

NamedArrays tree_of(const json& leaves) {
  NamedArrays tree;
  for (const auto& [name, values] : leaves.items()) tree[name] = array(values.get<std::vector<float>>());
  return tree;
}

/// Assigns only what the recording passed to optax, so that the replay checks the defaults too.
template <class T>
void assign_given(const json& call, const std::string& name, T& field) {
  for (const json& given : call.at("given")) {
    if (given == name) field = call.at("hyperparameters").at(name).get<T>();
  }
}

Schedule schedule_of(const json& call) {
  if (call.is_number()) return call.get<double>();
  const json& h = call.at("hyperparameters");
  return warmup_cosine_decay_schedule(h.at("init_value"), h.at("peak_value"), h.at("warmup_steps"),
                                      h.at("decay_steps"), h.at("end_value"), h.at("exponent"));
}

template <class Options>
Options options_of(const json& call) {
  Options options;
#define SHOAL_ASSIGN(field) \
  if constexpr (requires { options.field; }) assign_given(call, #field, options.field)
  SHOAL_ASSIGN(momentum);
  SHOAL_ASSIGN(nesterov);
  SHOAL_ASSIGN(initial_accumulator_value);
  SHOAL_ASSIGN(eps);
  SHOAL_ASSIGN(decay);
  SHOAL_ASSIGN(initial_scale);
  SHOAL_ASSIGN(eps_in_sqrt);
  SHOAL_ASSIGN(centered);
  SHOAL_ASSIGN(b1);
  SHOAL_ASSIGN(b2);
  SHOAL_ASSIGN(weight_decay);
#undef SHOAL_ASSIGN
  return options;
}

Optimizer stage_of(const json& call) {
  const std::string name = call.at("name");
  const json& h = call.at("hyperparameters");
  if (name == "clip_by_global_norm") return clip_by_global_norm(h.at("max_norm"));
  const Schedule rate = schedule_of(h.at("learning_rate"));
  if (name == "sgd") return sgd(rate, options_of<SgdOptions>(call));
  if (name == "adagrad") return adagrad(rate, options_of<AdagradOptions>(call));
  if (name == "rmsprop") return rmsprop(rate, options_of<RmspropOptions>(call));
  if (name == "adam") return adam(rate, options_of<AdamOptions>(call));
  if (name == "adamw") return adamw(rate, options_of<AdamwOptions>(call));
  throw std::logic_error("the recording uses " + name);
}

/// Follows a recording, which holds either the parameters after each step or the updates.
void replay(const json& entry, bool compiled) {
  SCOPED_TRACE(entry.at("chain").dump());
  std::vector<Optimizer> stages;
  for (const json& call : entry.at("chain")) stages.push_back(stage_of(call));
  const Optimizer optimizer = chain(stages);
  const auto update = [&](const NamedArrays& grads, const State& state, const NamedArrays& params) {
    return optimizer.update(grads, state, params);
  };
  const auto compiled_update = jit(update);

  const bool has_trajectory = entry.contains("trajectory");
  NamedArrays params = tree_of(entry.at("params"));
  State state = optimizer.init(params);
  for (std::size_t step = 0; step < entry.at("grads").size(); ++step) {
    const NamedArrays grads = tree_of(entry.at("grads").at(step));
    auto [updates, next] = compiled ? compiled_update(grads, state, params) : update(grads, state, params);
    state = std::move(next);
    params = apply_updates(params, updates);
    for (const auto& [name, want] : tree_of(entry.at(has_trajectory ? "trajectory" : "updates").at(step))) {
      EXPECT_TRUE(all_close((has_trajectory ? params : updates).at(name), want, 5e-6)) << name << " " << step;
    }
  }
  EXPECT_EQ(compiled_update.compile_count(), compiled ? 1U : 0U);
}

TEST(Optax, OptimizersAndClippingReplay) {
  std::vector<json> cases = recorded("optimizer");
  for (const json& entry : recorded("transform")) cases.push_back(entry);
  ASSERT_EQ(cases.size(), 19U);
  for (const json& entry : cases) {
    replay(entry, false);
    replay(entry, true);
  }
}

void expect_values(const Schedule& schedule, const std::vector<int>& steps,
                   const std::vector<double>& values) {
  for (std::size_t i = 0; i < steps.size(); ++i) {
    EXPECT_NEAR(schedule(steps[i]).item<double>(), values[i], 2e-7 + 1e-6 * values[i]) << "step " << steps[i];
  }
}

TEST(Optax, SchedulesReplay) {
  const std::vector<json> cases = recorded("schedule");
  ASSERT_EQ(cases.size(), 5U);
  for (const json& entry : cases) {
    SCOPED_TRACE(entry.at("schedule").dump());
    if (entry.contains("error")) {
      EXPECT_TRUE(throws([&] { schedule_of(entry.at("schedule")); }, {"decay_steps"}));
    } else {
      expect_values(schedule_of(entry.at("schedule")), entry.at("steps"), entry.at("values"));
    }
  }
}

TEST(Schedule, FollowsItsFormula) {
  expect_values(constant_schedule(0.5), {0, 1000}, {0.5, 0.5});
  expect_values(linear_schedule(1, 3, 4, 10), {0, 10, 11, 14, 99}, {1, 1, 1.5, 3, 3});
  expect_values(cosine_decay_schedule(2, 6, 0.25), {0, 2, 3, 6, 7}, {2, 1.625, 1.25, 0.5, 0.5});
  expect_values(exponential_decay(8, 2, 0.25, {.transition_begin = 1}), {0, 1, 2, 3}, {8, 8, 4, 2});
  expect_values(exponential_decay(8, 2, 0.25, {.staircase = true}), {0, 1, 2, 3, 4}, {8, 8, 2, 2, 0.5});
  expect_values(Schedule([](const Array& step) { return rsqrt(step + 1); }), {0, 3}, {1, 0.5});
}

struct Params {
  Array matrix, bias, counter;
  SHOAL_FIELDS(matrix, bias, counter)
};

Params mixed_params() { return {ones({2, 2}, DType::bf16), ones({2}, DType::f64), full({}, 7, DType::i32)}; }

TEST(Optimizer, KeepsWideStateAndLeavesIntegersAlone) {
  const Params params = mixed_params();
  const Optimizer optimizer = chain({clip_by_global_norm(1), adam(0.25)});
  const auto [updates, state] = optimizer.update(params, optimizer.init(params), params);
  EXPECT_EQ(tree_paths(state), (std::vector<std::string>{"1.count", "1.mean.bias", "1.mean.matrix",
                                                         "1.square.bias", "1.square.matrix"}));
  EXPECT_EQ(state.at("1.mean.matrix").dtype(), DType::f32);
  EXPECT_EQ(state.at("1.mean.bias").dtype(), DType::f64);

  const Params next = apply_updates(params, updates);
  EXPECT_TRUE(test::same_bits(next.matrix, full({2, 2}, 0.75, DType::bf16)));
  EXPECT_TRUE(all_close(next.bias, full({2}, 0.75)));
  EXPECT_TRUE(test::same_bits(next.counter, params.counter));
}

TEST(Optimizer, DecaysOnlyWhatTheMaskChooses) {
  const Params params = mixed_params();
  const Optimizer optimizer = adamw(0.5, {.weight_decay = 0.25, .mask = matrices_only()});
  const Params updates = optimizer.update(tree_map(zeros_like, params), optimizer.init(params), params).first;
  EXPECT_TRUE(all_close(updates.matrix, full({2, 2}, -0.125)));
  EXPECT_TRUE(all_close(updates.bias, zeros({2}), 0));
}

TEST(Optimizer, ChainsWithARuleOfTheUsers) {
  const Optimizer doubling([](const NamedArrays& /*params*/) { return State{{"factor", ones({})}}; },
                           [](const NamedArrays& grads, const State& state, const NamedArrays& /*params*/) {
                             const Array factor = 2 * state.at("factor");
                             return std::pair{tree_map([&](const Array& g) { return g * factor; }, grads),
                                              State{{"factor", factor}}};
                           });
  const Optimizer optimizer = chain({doubling, clip(5), sgd(1)});
  const Array x = array({1.0F, -2.0F});
  const auto [first, state] = optimizer.update(x, optimizer.init(x), x);
  EXPECT_TRUE(all_close(first, array({-2.0F, 4.0F})));
  EXPECT_TRUE(all_close(optimizer.update(x, state, x).first, array({-4.0F, 5.0F})));
}

TEST(Optimizer, GlobalNormSpansAllLeaves) {
  EXPECT_FLOAT_EQ(global_norm(std::pair{array({3.0F, 4.0F}), full({1, 1}, 12)}).item<float>(), 13);
  EXPECT_EQ(global_norm(Arrays{}).item<float>(), 0);
}

TEST(Optimizer, NamesWhatDoesNotFit) {
  const NamedArrays params{{"w", ones({3})}};
  const Optimizer optimizer = adam(0.1);
  const auto update = [&](const NamedArrays& grads, const State& state) {
    return [&optimizer, &params, grads, state] { return optimizer.update(grads, state, params); };
  };
  const State state = optimizer.init(params);
  EXPECT_TRUE(throws(update({{"w", ones({1})}}, state), {"\"w\"", "[3]", "[1]"}));
  EXPECT_TRUE(throws(update({}, state), {"\"w\"", "missing"}));
  EXPECT_TRUE(throws(update({{"w", ones({3})}, {"v", ones({3})}}, state), {"\"v\"", "no parameter"}));
  EXPECT_TRUE(throws(update(params, sgd(0.1).init(params)), {"\"mean.w\"", "init"}));
  EXPECT_TRUE(throws([] { adam(0.1, {.b2 = 1}); }, {"adam", "b2 is 1"}));
  EXPECT_TRUE(throws([] { clip_by_global_norm(0); }, {"max_norm is 0"}));
}

}  // namespace
}  // namespace shoal::optim
