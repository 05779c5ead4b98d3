#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "run/metric_goal.h"
#include "train/strategy.h"

namespace shoal::detail {

/// All that a run has learnt, and where it stands. Every worker has a copy, and each function that changes it
/// does so only after its last exchange. On a mesh that splits the state, each has only its parts.
class RunState {
 public:
  /// `options` have their shards, and outlive it.
  RunState(const TrainingInputs& inputs, const TrainerOptions& options, const StrategyType& type,
           std::int64_t total_steps, const std::string& loss_digest);

  [[nodiscard]] const TrainStep& train_step() const { return train_step_; }
  [[nodiscard]] const Strategy& strategy() const { return *strategy_; }
  [[nodiscard]] const Metadata& identity() const { return identity_; }
  [[nodiscard]] std::int64_t step() const { return step_; }
  /// The report of `step()`. There is none if that step came from a checkpoint.
  [[nodiscard]] const std::optional<StepReport>& report() const { return report_; }
  [[nodiscard]] const BestWeights& best() const { return best_; }

  // A step has up to three parts: training, a merge and a validation. A worker may be lost between them.

  /// Returns the loss. If that is not finite, nothing has changed.
  double train(bool validates);
  /// The same for a strategy that `carries_vote`. It gives nothing, and changes nothing, if `may_update` says
  /// no.
  std::optional<double> train(bool validates, FunctionRef<bool()> may_update);
  [[nodiscard]] bool needs_merge() const { return needs_merge_; }
  void merge();
  [[nodiscard]] bool needs_validation() const { return needs_validation_; }
  void ask_for_validation() { needs_validation_ = true; }
  /// `validation` is empty if it was cut short.
  void finish_validation(const std::optional<Evaluation>& validation);
  [[nodiscard]] bool is_between_steps() const { return !needs_merge_ && !needs_validation_; }

  /// Throws unless a validation would give the metric that early stopping follows.
  void check_monitor(const Objective& validation) const;
  /// `best()`, or the present weights if `validation` shows them to be better.
  [[nodiscard]] BestWeights best_given(const Evaluation& validation) const;
  [[nodiscard]] bool out_of_patience() const;
  /// The workers have agreed to end `fit` here.
  [[nodiscard]] bool stopped() const { return stopped_; }
  void set_stopped(bool stopped) { stopped_ = stopped; }
  /// They have found that the dataset has no batch for the next step.
  [[nodiscard]] bool out_of_data() const { return out_of_data_; }
  void set_out_of_data(bool is_out) { out_of_data_ = is_out; }

  /// Whether `checkpoint` would be whole. It is the same on all workers.
  [[nodiscard]] bool can_checkpoint() const;
  // See Strategy.
  [[nodiscard]] bool needs_gathering(bool for_checkpoint) const {
    return !needs_merge_ && strategy_->needs_gathering(for_checkpoint);
  }
  void gather(bool has_folder) { strategy_->gather(best_, has_folder); }
  void deal_out();
  void enter_group(bool founding) { strategy_->enter_group(founding, step_); }

  /// For a run that has to end: gives up the steps that only parameter servers hold.
  void roll_back_to_snapshot();
  /// `weights`, without those that `TrainerOptions::adapters_only` keeps out of the run folder.
  [[nodiscard]] NamedArrays to_store(NamedArrays weights) const;
  [[nodiscard]] Checkpoint checkpoint() const;
  /// Throws InvalidArgument if it is of another model or optimizer. Call `enter_group` next.
  void restore(const Checkpoint& checkpoint);

  // See Replica.
  [[nodiscard]] std::int64_t version() const;
  [[nodiscard]] Weights save() const;
  void load(Weights saved);

  /// The weights that are trained. The others may be infinite on purpose, as a mask or a running maximum is.
  [[nodiscard]] std::set<std::string> parameter_names() const;

 private:
  void release_batches();
  double finish_step(const Evaluation& figures, bool validates);

  const TrainerOptions& options_;
  MetricGoal goal_;
  Metadata identity_;
  NamedArrays omitted_;
  TrainStep train_step_;
  std::unique_ptr<Strategy> strategy_;
  std::int64_t step_ = 0;
  std::optional<StepReport> report_;
  BestWeights best_;
  bool needs_merge_ = false, needs_validation_ = false, stopped_ = false, out_of_data_ = false;
};

}  // namespace shoal::detail
