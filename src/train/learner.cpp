#include "train/learner.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <utility>

#include "base/fail.h"
#include "base/text.h"
#include "shoal/autodiff.h"
#include "shoal/maps.h"
#include "shoal/math.h"
#include "shoal/random.h"
#include "train/objective.h"

namespace shoal::detail {
namespace {

/// Sets the keys of training passes apart from those that a model's weights took from the same seed.
constexpr std::int32_t kTrainingStream = 0x7472616e;

Arrays pick(const Arrays& leaves, const std::vector<std::size_t>& positions) {
  Arrays picked;
  picked.reserve(positions.size());
  for (const std::size_t position : positions) picked.push_back(leaves[position]);
  return picked;
}

NamedArrays by_name(const std::vector<std::string>& names, const Arrays& leaves) {
  NamedArrays named;
  for (std::size_t i = 0; i < names.size(); ++i) named.emplace(names[i], leaves[i]);
  return named;
}

/// In a dtype that shards can be added in.
Array widen(const Array& x) {
  return astype(x, is_floating(x.dtype()) ? promote_types(x.dtype(), DType::f32) : DType::f64);
}

Array narrow(const Array& x, DType dtype) { return astype(is_floating(dtype) ? x : round(x), dtype); }

bool covers(std::string_view prefix, std::string_view path) {
  return path.starts_with(prefix) && (path.size() == prefix.size() || path[prefix.size()] == '.');
}

void check_frozen(const std::vector<std::string>& frozen, const std::vector<std::string>& paths) {
  for (const std::string& prefix : frozen) {
    if (std::ranges::none_of(paths, [&](const std::string& path) { return covers(prefix, path); })) {
      fail("there is no \"{}\" to freeze. Use one of these paths, or its start up to a dot: {}.", prefix,
           join(paths, std::identity()));
    }
  }
}

void check_assignment(const std::string& path, const Array& before, const Array& after) {
  if (before.shape() == after.shape()) return;
  fail("the loss changes the shape of \"{}\" from {} to {}. State must keep its shape.", path,
       to_string(before.shape()), to_string(after.shape()));
}

}  // namespace

Arrays copy_of(const Arrays& arrays) {
  // A new array over the same memory will do: an update never writes over memory that another array shares.
  return tree_map([](const Array& x) { return device_get(astype(x, x.dtype())); }, arrays);
}

Learner::Learner(const FlatModel& model, Objective objective, optim::Optimizer optimizer,
                 const TrainerOptions& options)
    : objective_(std::move(objective)),
      optimizer_(std::move(optimizer)),
      batches_{objective_.source.size, options.batch, options.seed, objective_.source.block},
      paths_(model.paths),
      variables_{copy_of(model.leaves), {}},
      sum_(std::bind_front(&Learner::differentiate, this), {options.shards, options.devices, options.wait}),
      // The update cannot be cancelled: it writes over the weights, so it has to finish.
      update_(std::bind_front(&Learner::apply, this),
              Jit({.donate_argnums = {0}, .devices = options.devices, .wait = {options.wait.timeout}})) {
  assign_roles(options.frozen);
  const optim::State state = optimizer_.init(name_parameters(pick(variables_.model, parameters_)));
  optimizer_paths_ = tree_paths(state);
  // A state may hold one array twice, or a parameter itself.
  variables_.optimizer = copy_of(tree_leaves(state));
}

void Learner::assign_roles(const std::vector<std::string>& frozen) {
  check_frozen(frozen, paths_);
  const auto observe = [&](const Arrays& before, const Shard& shard) {
    Arrays after = before;
    const nn::Loss loss = compute_loss(objective_, after, shard.examples, pass_for(shard));
    for (std::size_t i = 0; i < before.size(); ++i) {
      if (std::ranges::any_of(frozen, [&](const std::string& prefix) { return covers(prefix, paths_[i]); }))
        continue;
      if (!after[i].is(before[i])) {
        check_assignment(paths_[i], before[i], after[i]);
        state_.push_back(i);
      } else if (is_floating(before[i].dtype())) {
        parameters_.push_back(i);
      }
    }
    return loss.sum;
  };
  // Tracing shows what the loss assigns without computing anything.
  shoal::graph_text(observe, variables_.model, load(0, {0, batches_.length(0)}));
  if (parameters_.empty()) {
    fail(
        "the model has nothing to train. Leave a floating-point array that is not frozen, and that the loss "
        "does not assign.");
  }
}

NamedArrays Learner::name_parameters(const Arrays& parameters) const {
  NamedArrays named;
  for (std::size_t i = 0; i < parameters.size(); ++i) named.emplace(paths_[parameters_[i]], parameters[i]);
  return named;
}

Learner::Shard Learner::load(std::int64_t step, RowRange rows) const {
  return {read_examples(objective_.source, batches_.indices(step, rows)),
          array({static_cast<std::uint32_t>(step), static_cast<std::uint32_t>(rows.begin)})};
}

nn::Pass Learner::pass_for(const Shard& shard) const {
  const Array key =
      random::fold_in(random::fold_in(random::key(batches_.seed), kTrainingStream), shard.origin[0]);
  const Array positions = shard.origin[1] + arange(row_count(shard.examples), DType::u32);
  return nn::Pass::training(nn::example_keys(key, positions));
}

Learner::Sums Learner::differentiate(const Arrays& model, const Shard& shard) const {
  const nn::Pass pass = pass_for(shard);
  const auto of_parameters = [&](const Arrays& parameters) {
    Arrays leaves = model;
    for (std::size_t i = 0; i < parameters.size(); ++i) leaves[parameters_[i]] = parameters[i];
    const nn::Loss loss = compute_loss(objective_, leaves, shard.examples, pass);
    return std::pair{loss.sum, std::pair{loss.count, pick(leaves, state_)}};
  };
  const auto [value, gradients] = shoal::value_and_grad(of_parameters)(pick(model, parameters_));
  const auto& [count, state] = value.second;
  const Array examples = full({}, row_count(shard.examples));
  return {widen(value.first), widen(count), examples, tree_map(widen, gradients),
          tree_map([&](const Array& leaf) { return widen(leaf) * examples; }, state)};
}

Learner::Variables Learner::apply(Variables variables, const Sums& sums) const {
  const Array scale = where(sums.count > 0, 1.0 / sums.count, 0.0);
  const Arrays gradients =
      tree_map([&](const Array& sum) { return sum * astype(scale, sum.dtype()); }, sums.gradients);
  const auto [updates, next] =
      optimizer_.update(name_parameters(gradients), by_name(optimizer_paths_, variables.optimizer),
                        name_parameters(pick(variables.model, parameters_)));
  variables.optimizer = select_named(optimizer_paths_, variables.optimizer, next);
  for (const std::size_t position : parameters_) {
    Array& leaf = variables.model[position];
    leaf = optim::apply_updates(leaf, updates.at(paths_[position]));
  }
  for (std::size_t i = 0; i < state_.size(); ++i) {
    Array& leaf = variables.model[state_[i]];
    leaf = narrow(sums.state[i] / sums.examples, leaf.dtype());
  }
  return variables;
}

double Learner::train(std::int64_t step) {
  const Sums sums = sum_.over_rows(variables_.model, batches_.length(step),
                                   [&](RowRange rows) { return load(step, rows); });
  const auto count = sums.count.item<double>();
  const double loss = sums.loss.item<double>() / (count == 0 ? 1 : count);
  if (std::isfinite(loss)) variables_ = update_(variables_, sums);
  return loss;
}

NamedArrays Learner::weights() const { return by_name(paths_, variables_.model); }

NamedArrays Learner::parameters() const { return name_parameters(pick(variables_.model, parameters_)); }

NamedArrays Learner::optimizer_state() const { return by_name(optimizer_paths_, variables_.optimizer); }

void Learner::restore(const NamedArrays& weights, const NamedArrays& optimizer_state) {
  variables_ = {select_named(paths_, variables_.model, weights),
                select_named(optimizer_paths_, variables_.optimizer, optimizer_state)};
}

std::vector<std::string> Learner::compile_reasons() const {
  std::vector<std::string> reasons = sum_.compile_reasons();
  for (const std::string& reason : update_.compile_reasons()) reasons.push_back("update: " + reason);
  return reasons;
}

}  // namespace shoal::detail
