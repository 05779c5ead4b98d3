#include "train/run_state.h"

#include <algorithm>
#include <cmath>

#include <fmt/core.h>

#include "base/text.h"
#include "cluster/job.h"
#include "ops/rules.h"
#include "run/prefixes.h"
#include "shoal/detail/batch_stream.h"
#include "step/digest.h"
#include "step/objective.h"
#include "train/identity.h"
#include "train/stream_sharing.h"

namespace shoal::detail {
namespace {

constexpr std::string_view kProgressPrefix = "progress.";
constexpr std::string_view kMetricPrefix = "metric.";
constexpr std::string_view kValidationPrefix = "validation.";

using Numbers = std::map<std::string, double>;

void add_numbers(NamedArrays& arrays, std::string_view prefix, const Numbers& numbers) {
  for (const auto& [name, value] : numbers)
    arrays[std::string(prefix) + name] = Array(std::vector{value}, {});
}

Numbers take_numbers(NamedArrays& arrays, std::string_view prefix) {
  Numbers numbers;
  for (const auto& [name, value] : take_prefixed(arrays, prefix)) numbers[name] = value.item<double>();
  return numbers;
}

MetricGoal goal_of(const std::string& monitor) {
  MetricGoal goal = MetricGoal::parse(monitor.empty() ? "loss" : monitor);
  if (goal.name == monitor && monitor != "accuracy")
    fail("monitor is \"{0}\", which does not say whether more is better. Write max:{0} or min:{0}.", monitor);
  return goal;
}

StepReport report_of(const Batches& batches, std::int64_t steps_done, const Evaluation& figures) {
  return {steps_done,
          batches.examples_before(steps_done),
          batches.epoch(steps_done - 1),
          figures.loss,
          std::nullopt,
          figures.metrics};
}

}  // namespace

RunState::RunState(const TrainingInputs& inputs, const TrainerOptions& options, const StrategyType& type,
                   std::int64_t total_steps, const std::string& loss_digest)
    : options_(options),
      goal_(goal_of(options.monitor)),
      identity_(identity_of(options, inputs)),
      omitted_(omitted_weights(options, inputs)),
      train_step_(inputs, options,
                  type.splits_state ? TrainStep::Allocation::deferred : TrainStep::Allocation::eager),
      strategy_(type.make(train_step_, options, total_steps)) {
  if (!type.uses_servers && Job::current() != nullptr && !Job::current()->servers().empty() &&
      process_index() == 0) {
    options.log(
        fmt::format("warning: the strategy {} leaves the parameter servers idle. Choose ps-async or ps-sync.",
                    options.strategy.name()));
  }
  identity_[kTracedBy] = SHOAL_VERSION;
  identity_[kTracedLoss] = loss_digest;
  identity_[kTracedOptimizer] = digest_of(*train_step_.update_graph());
}

double RunState::train(bool validates) {
  release_batches();
  return finish_step(strategy_->train(step_), validates);
}

std::optional<double> RunState::train(bool validates, FunctionRef<bool()> may_update) {
  release_batches();
  const std::optional<Evaluation> figures = strategy_->train_with_vote(step_, may_update);
  return figures ? std::optional(finish_step(*figures, validates)) : std::nullopt;
}

void RunState::release_batches() {
  if (BatchStream* stream = train_step_.batches().stream())
    stream->release_before(strategy_->steps_held(step_));
}

double RunState::finish_step(const Evaluation& figures, bool validates) {
  if (!std::isfinite(figures.loss)) return figures.loss;
  report_ = report_of(train_step_.batches(), ++step_, figures);
  needs_merge_ = strategy_->drifts() && strategy_->meets_after(step_);
  needs_validation_ = validates && options_.eval_every > 0 && step_ % options_.eval_every == 0;
  return figures.loss;
}

void RunState::merge() {
  strategy_->merge();
  needs_merge_ = false;
}

void RunState::roll_back_to_snapshot() {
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

void RunState::check_monitor(const Objective& validation) const {
  if (goal_.name == "loss") return;
  const std::vector<std::string> metrics = metrics_of(validation, types_of(train_step_.leaves()));
  if (std::ranges::count(metrics, goal_.name) > 0) return;
  fail("monitor is \"{}\", but the loss has no such metric. Choose from: {}.", options_.monitor,
       join(joined({std::string("loss")}, metrics), std::identity()));
}

BestWeights RunState::best_given(const Evaluation& validation) const {
  const double cost =
      goal_.cost_of(goal_.name == "loss" ? validation.loss : validation.metrics.at(goal_.name));
  if (std::isfinite(cost) && (best_.arrays.empty() || cost < best_.loss))
    return {train_step_.name_leaves(copy_of(strategy_->common_leaves())), cost, step_, step_};
  return {best_.arrays, best_.loss, best_.step, step_};
}

bool RunState::out_of_patience() const {
  return !best_.arrays.empty() && (best_.validated - best_.step) / options_.eval_every >= options_.patience;
}

bool RunState::can_checkpoint() const {
  return !needs_merge_ && !needs_gathering(true) && !strategy_->is_in_parts() &&
         strategy_->steps_held(step_) == step_;
}

Checkpoint RunState::checkpoint() const {
  Checkpoint checkpoint{step_,
                        {to_store(train_step_.weights()), options_.metadata},
                        train_step_.optimizer_state(),
                        identity_,
                        options_.devices.front().description(),
                        best_};
  checkpoint.best.arrays = to_store(best_.arrays);
  strategy_->save(checkpoint);
  if (BatchStream* stream = train_step_.batches().stream())
    checkpoint.stream = stream->save(strategy_->steps_held(step_));
  return checkpoint;
}

NamedArrays RunState::to_store(NamedArrays weights) const {
  std::erase_if(weights, [&](const auto& weight) { return omitted_.contains(weight.first); });
  return weights;
}

void RunState::restore(const Checkpoint& checkpoint) {
  // Replicas never give up their frozen weights, and reading them again would hold them twice.
  const NamedArrays present = options_.mesh.splits_state() ? omitted_ : train_step_.weights();
  const auto whole = [&](NamedArrays stored) {
    for (const auto& [path, weight] : omitted_) stored[path] = present.at(path);
    return stored;
  };
  train_step_.restore(whole(checkpoint.model.arrays), checkpoint.optimizer);
  strategy_->restore(checkpoint);
  if (BatchStream* stream = train_step_.batches().stream()) stream->restore(checkpoint.stream);
  step_ = checkpoint.step;
  if (options_.patience > 0) {
    best_ = checkpoint.best;
    if (!best_.arrays.empty()) best_.arrays = whole(best_.arrays);
  }
  report_.reset();
}

std::int64_t RunState::version() const {
  return 16 * step_ + (needs_merge_ ? 0 : 8) + (needs_validation_ ? 0 : 4) + (out_of_data_ ? 2 : 0) +
         (stopped_ ? 1 : 0);
}

Weights RunState::save() const {
  Weights saved = to_weights(checkpoint());
  Numbers progress{{"version", static_cast<double>(version())}};
  if (report_) {
    progress["loss"] = report_->loss;
    add_numbers(saved.arrays, kMetricPrefix, report_->metrics);
  }
  if (report_ && report_->validation) {
    progress.insert({{"val_loss", report_->validation->loss}, {"val_count", report_->validation->count}});
    add_numbers(saved.arrays, kValidationPrefix, report_->validation->metrics);
  }
  add_numbers(saved.arrays, kProgressPrefix, progress);
  return saved;
}

void RunState::load(Weights saved) {
  Numbers progress = take_numbers(saved.arrays, kProgressPrefix);
  const bool has_report = progress.contains("loss");
  const Evaluation figures{progress["loss"], take_numbers(saved.arrays, kMetricPrefix)};
  const bool has_validation = progress.contains("val_loss");
  const Evaluation validation{progress["val_loss"], take_numbers(saved.arrays, kValidationPrefix),
                              progress["val_count"]};
  restore(to_checkpoint(std::move(saved), "another worker's state"));
  const auto version = static_cast<std::int64_t>(progress.at("version"));
  needs_merge_ = (version & 8) == 0;
  needs_validation_ = (version & 4) == 0;
  out_of_data_ = (version & 2) != 0;
  stopped_ = (version & 1) != 0;
  if (has_report) report_ = report_of(train_step_.batches(), step_, figures);
  if (has_validation) report_->validation = validation;
}

void RunState::deal_out() {
  needs_validation_ = stopped_ = out_of_data_ = false;
  strategy_->deal_out(step_, best_);
  if (BatchStream* stream = train_step_.batches().stream()) share_position(*stream, step_, options_.wait);
  report_.reset();
}

std::set<std::string> RunState::parameter_names() const {
  std::set<std::string> names;
  for (const auto& [name, x] :
       train_step_.name_parameters(selected(train_step_.leaves(), train_step_.trained())))
    names.insert(name);
  return names;
}

}  // namespace shoal::detail
