#include "train/run_state.h"

#include <cmath>

#include "shoal/distributed.h"
#include "shoal/math.h"
#include "train/options.h"
#include "train/prefixes.h"

namespace shoal::detail {
namespace {

constexpr std::string_view kProgressPrefix = "progress.";
constexpr std::string_view kMetricPrefix = "metric.";
constexpr std::string_view kWeightsPrefix = "weights.";
constexpr std::string_view kOptimizerPrefix = "optimizer.";

Array number(double value) { return {std::vector{value}, {}}; }

NamedArrays numbers_of(const Evaluation& validation) {
  NamedArrays numbers{{"val_loss", number(validation.loss)}, {"val_count", number(validation.count)}};
  for (const auto& [name, value] : validation.metrics)
    numbers[std::string(kMetricPrefix) + name] = number(value);
  return numbers;
}

std::optional<Evaluation> validation_in(NamedArrays numbers) {
  if (!numbers.contains("val_loss")) return std::nullopt;
  Evaluation validation{numbers["val_loss"].item<double>(), {}, numbers["val_count"].item<double>()};
  for (const auto& [name, value] : take_prefixed(numbers, kMetricPrefix))
    validation.metrics[name] = value.item<double>();
  return validation;
}

StepReport report_of(const Batches& batches, std::int64_t steps_done, double loss) {
  return {steps_done, batches.examples_before(steps_done), batches.epoch(steps_done - 1), loss};
}

}  // namespace

RunState::RunState(const FlatModel& model, Objective objective, optim::Optimizer optimizer,
                   const TrainerOptions& options, std::int64_t total_steps)
    : options_(options),
      identity_(identity_of(options, model, objective.source)),
      learner_(model, std::move(objective), std::move(optimizer), options),
      strategy_(Strategy::make(learner_, options, total_steps)) {}

double RunState::train(bool validates) {
  const double loss = strategy_->train(step_);
  if (!std::isfinite(loss)) return loss;
  report_ = report_of(learner_.batches(), ++step_, loss);
  needs_merge_ = strategy_->drifts() && strategy_->meets_after(step_);
  needs_validation_ = validates && options_.eval_every > 0 && step_ % options_.eval_every == 0;
  if (has_worker_state(options_)) workers_.reset();
  return loss;
}

void RunState::merge() {
  strategy_->merge();
  needs_merge_ = false;
  if (has_worker_state(options_)) workers_.reset();
}

void RunState::retreat_to_held() {
  const std::int64_t held = strategy_->steps_held(step_);
  if (held == std::exchange(step_, held)) return;
  needs_merge_ = needs_validation_ = false;
  report_.reset();
}

void RunState::finish_validation(const std::optional<Evaluation>& validation) {
  needs_validation_ = false;
  if (report_) report_->validation = validation;
  if (validation && options_.patience > 0) best_ = best_given(*validation);
}

BestWeights RunState::best_given(const Evaluation& validation) const {
  if (std::isfinite(validation.loss) && (best_.arrays.empty() || validation.loss < best_.loss))
    return {learner_.name_leaves(copy_of(strategy_->common_leaves())), validation.loss, step_, step_};
  return {best_.arrays, best_.loss, best_.step, step_};
}

bool RunState::out_of_patience() const {
  return !best_.arrays.empty() && (best_.validated - best_.step) / options_.eval_every >= options_.patience;
}

NamedArrays RunState::own_part() const {
  NamedArrays own = strategy_->state.own;
  if (!strategy_->drifts()) return own;
  add_prefixed(own, kWeightsPrefix, learner_.weights());
  add_prefixed(own, kOptimizerPrefix, learner_.optimizer_state());
  return own;
}

bool RunState::needs_gathering() const { return !needs_merge_ && !workers_ && process_count() > 1; }

bool RunState::can_checkpoint() const {
  return !needs_merge_ && !needs_gathering() && strategy_->steps_held(step_) == step_;
}

void RunState::gather_workers() {
  const NamedArrays all = distributed::all_gather(own_part(), options_.wait);
  std::vector<NamedArrays> parts;
  for (int index = 0; index < process_count(); ++index)
    parts.push_back(tree_map([&](const Array& rows) { return rows[index]; }, all));
  workers_ = std::move(parts);
}

Checkpoint RunState::checkpoint() const {
  const auto workers = workers_               ? *workers_
                       : process_count() == 1 ? std::vector{own_part()}
                                              : std::vector<NamedArrays>();
  return {step_,
          {learner_.weights(), options_.metadata},
          learner_.optimizer_state(),
          identity_,
          options_.devices.front().description(),
          best_,
          strategy_->state.shared,
          workers};
}

void RunState::restore(const Checkpoint& checkpoint) {
  learner_.restore(checkpoint.model.arrays, checkpoint.optimizer);
  strategy_->state = {checkpoint.strategy, {}};
  step_ = checkpoint.step;
  if (options_.patience > 0) best_ = checkpoint.best;
  workers_ = checkpoint.workers;
  report_.reset();
}

bool RunState::take_own_part(bool founding) {
  strategy_->state.own.clear();
  if (!founding || std::ssize(*workers_) != process_count()) {
    const bool had_none = !has_worker_state(options_) || (workers_ && workers_->empty());
    workers_.emplace();
    return had_none;
  }
  // The list stays for the first checkpoint, and steps take over the memory of what they are given.
  const NamedArrays& part = (*workers_)[process_index()];
  NamedArrays own = tree_unflatten(part, copy_of(tree_leaves(part)));
  if (strategy_->drifts()) {
    const NamedArrays weights = take_prefixed(own, kWeightsPrefix);
    learner_.restore(weights, take_prefixed(own, kOptimizerPrefix));
  }
  strategy_->state.own = std::move(own);
  return true;
}

std::int64_t RunState::version() const {
  return 8 * step_ + (needs_merge_ ? 0 : 4) + (needs_validation_ ? 0 : 2) + (stopped_ ? 1 : 0);
}

Weights RunState::save() const {
  NamedArrays progress{{"version", number(static_cast<double>(version()))}};
  if (report_) progress["loss"] = number(report_->loss);
  if (report_ && report_->validation) progress.merge(numbers_of(*report_->validation));
  Weights saved = to_weights(checkpoint());
  add_prefixed(saved.arrays, kProgressPrefix, progress);
  return saved;
}

void RunState::load(Weights saved) {
  NamedArrays progress = take_prefixed(saved.arrays, kProgressPrefix);
  restore(to_checkpoint(std::move(saved), "another worker's state"));
  const auto version = progress.at("version").item<std::int64_t>();
  needs_merge_ = (version & 4) == 0;
  needs_validation_ = (version & 2) == 0;
  stopped_ = (version & 1) != 0;
  if (!progress.contains("loss")) return;
  report_ = report_of(learner_.batches(), step_, progress["loss"].item<double>());
  report_->validation = validation_in(std::move(progress));
}

std::optional<std::string> RunState::find_non_finite() const {
  const auto is_bad = [](const Array& x, bool may_be_infinite) {
    return is_floating(x.dtype()) && any(may_be_infinite ? isnan(x) : ~isfinite(x)).item<bool>();
  };
  // What is not trained may be infinite on purpose, as a mask or a running maximum is.
  const NamedArrays parameters = learner_.parameters();
  for (const auto& [name, x] : learner_.weights()) {
    if (is_bad(x, !parameters.contains(name))) return name;
  }
  for (const auto& [name, x] : learner_.optimizer_state()) {
    if (is_bad(x, false)) return name;
  }
  return std::nullopt;
}

}  // namespace shoal::detail
