#include "shoal/trainer.h"

#include <algorithm>
#include <chrono>
#include <cmath>

#include "base/fail.h"
#include "base/numeric.h"
#include "shoal/math.h"
#include "train/learner.h"
#include "train/options.h"
#include "train/run_folder.h"

namespace shoal::detail {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::minutes kDefaultCheckpointInterval{1};

std::optional<RunFolder> open_folder(const TrainerOptions& options) {
  if (options.out.empty()) return std::nullopt;
  return RunFolder(options.out, options.resume);
}

}  // namespace

class FlatTrainer::State {
 public:
  State(const FlatModel& model, Objective objective, optim::Optimizer optimizer, TrainerOptions options)
      : options_(complete(std::move(options))),
        total_steps_(shoal::total_steps(options_, objective.source.size)),
        folder_(open_folder(options_)) {
    const std::optional<Checkpoint> checkpoint =
        folder_ ? folder_->load_checkpoint(options_.log) : std::nullopt;
    if (options_.shards == 0) {
      options_.shards =
          checkpoint ? saved_shards(*checkpoint) : default_shards(options_, objective.source.size);
    }
    if (options_.patience > 0 && options_.eval_every == 0)
      options_.eval_every = Batches{objective.source.size, options_.batch}.per_epoch();
    paths_ = model.paths;
    identity_ = identity_of(options_, model, objective.source);
    if (checkpoint) check_resumable(*checkpoint, options_, identity_);
    learner_ = std::make_unique<Learner>(model, std::move(objective), std::move(optimizer), options_);
    if (checkpoint) restore(*checkpoint);
    if (folder_) folder_->begin(step_, settings_of(options_), options_.log);
    // With a checkpoint from the start, every resume is checked against one, and every failure leaves one.
    save_checkpoint();
  }

  StepReport step(const Objective* validation) {
    if (folder_) folder_->mark_unfinished();
    final_leaves_.clear();
    const double loss = saving_if_cancelled([&] { return learner_->train(step_); });
    check_loss(loss, "loss of", step_ + 1);
    const Batches& batches = learner_->batches();
    StepReport report{step_ + 1, batches.examples_before(step_ + 1), batches.epoch(step_), loss};
    ++step_;

    if (validation != nullptr && is_due(options_.eval_every))
      report.validation = try_to_validate(*validation);
    if (report.validation) keep_if_best(best_, *report.validation);
    if (folder_ && (is_due(options_.log_every) || step_ == total_steps_ || report.validation))
      folder_->record(report);
    if (options_.checkpoint_every > 0 ? is_due(options_.checkpoint_every)
                                      : Clock::now() - saved_at_ >= kDefaultCheckpointInterval) {
      save_checkpoint();
    }
    for (const auto& callback : callbacks_) callback(report);
    return report;
  }

  TrainingSummary fit(const Objective* validation) {
    TrainingSummary summary;
    stopped_ = false;
    final_leaves_.clear();
    const bool stops_early = options_.patience > 0;
    if (stops_early && validation == nullptr)
      fail("patience is set, but there is nothing to validate on. Pass a source to fit.");
    // A cancellation may have cut this step's validation short before the checkpoint was written.
    if (stops_early && is_due(options_.eval_every) && best_.validated < step_)
      keep_if_best(best_, saving_if_cancelled([&] { return validate(*validation); }));
    while (step_ < total_steps_ && !stopped_ && !out_of_patience())
      summary.validation = step(validation).validation;
    summary.steps = step_;
    summary.examples = learner_->batches().examples_before(step_);

    folder_ ? save_checkpoint() : check_finite();
    if (validation != nullptr && !summary.validation) {
      summary.validation = saving_if_cancelled([&] { return validate(*validation); });
    }
    if (summary.validation && summary.validation->count > 0)
      check_loss(summary.validation->loss, "validation loss after", step_);
    NamedArrays weights = learner_->weights();
    if (stops_early) weights = choose_best(summary, *validation);
    if (folder_) {
      folder_->save_model({std::move(weights), options_.metadata});
      folder_->save_summary(summary);
    }
    return summary;
  }

  void save_checkpoint() {
    if (!folder_ || saved_step_ == step_) return;
    check_finite();
    folder_->save_checkpoint({step_,
                              {learner_->weights(), options_.metadata},
                              learner_->optimizer_state(),
                              identity_,
                              processor(),
                              best_});
    saved_step_ = step_;
    saved_at_ = Clock::now();
  }

  [[nodiscard]] EvaluationOptions evaluation_options() const {
    return {ceil_div(learner_->batches().length(0), options_.shards), options_.devices, options_.wait};
  }

  void on_step(std::function<void(const StepReport&)> callback) { callbacks_.push_back(std::move(callback)); }
  void stop() { stopped_ = true; }
  [[nodiscard]] const Learner& learner() const { return *learner_; }
  [[nodiscard]] const Arrays& leaves() const {
    return final_leaves_.empty() ? learner_->leaves() : final_leaves_;
  }
  [[nodiscard]] std::int64_t steps_done() const { return step_; }
  [[nodiscard]] std::int64_t total_steps() const { return total_steps_; }
  [[nodiscard]] int shards() const { return options_.shards; }

 private:
  [[nodiscard]] bool is_due(std::int64_t every) const { return every > 0 && step_ % every == 0; }
  [[nodiscard]] std::string processor() const { return options_.devices.front().description(); }

  void restore(const Checkpoint& checkpoint) {
    const std::string folder = options_.out.string();
    if (checkpoint.step > total_steps_ && (options_.steps > 0 || options_.epochs > 0)) {
      fail("cannot resume {}: it has done {} steps, and this run ends at {}. Ask for {} or more.", folder,
           checkpoint.step, total_steps_, checkpoint.step);
    }
    try {
      learner_->restore(checkpoint.model.arrays, checkpoint.optimizer);
    } catch (const InvalidArgument& error) {
      fail("cannot resume {}: it has another model or optimizer. {}", folder, error.what());
    }
    saved_step_ = step_ = checkpoint.step;
    if (options_.patience > 0) best_ = checkpoint.best;
    options_.log(fmt::format("Resuming {} after step {}.", folder, step_));
    if (checkpoint.processor != processor()) {
      options_.log(
          fmt::format("warning: the run comes from {} and goes on with {}, which may round differently.",
                      checkpoint.processor, processor()));
    }
  }

  [[nodiscard]] Evaluation validate(const Objective& validation) const {
    return evaluate(leaves(), validation, evaluation_options());
  }

  void keep_if_best(BestWeights& best, const Evaluation& validation) const {
    if (options_.patience == 0) return;
    best.validated = step_;
    if (!std::isfinite(validation.loss) || (!best.arrays.empty() && validation.loss >= best.loss)) return;
    const NamedArrays weights = learner_->weights();
    best = {tree_unflatten(weights, copy_of(tree_leaves(weights))), validation.loss, step_, step_};
  }

  [[nodiscard]] bool out_of_patience() const {
    return !best_.arrays.empty() && (best_.validated - best_.step) / options_.eval_every >= options_.patience;
  }

  /// The last step competes too, but off the record, since a longer run would not have validated it.
  NamedArrays choose_best(TrainingSummary& summary, const Objective& validation) {
    BestWeights best = best_;
    keep_if_best(best, *summary.validation);
    final_leaves_ = select_named(paths_, learner_->leaves(), best.arrays);
    summary.best_step = best.step;
    if (best.step != step_) summary.validation = saving_if_cancelled([&] { return validate(validation); });
    return best.arrays;
  }

  /// Nothing if it is cancelled, so that the step is still reported. Whatever comes next stops the run.
  [[nodiscard]] std::optional<Evaluation> try_to_validate(const Objective& validation) const {
    try {
      return validate(validation);
    } catch (const Cancelled&) {
      return std::nullopt;
    }
  }

  template <class Work>
  std::invoke_result_t<Work> saving_if_cancelled(const Work& work) {
    try {
      if (options_.wait.cancellation.cancelled()) throw Cancelled("cancelled");
      return work();
    } catch (const Cancelled&) {
      save_checkpoint();
      fail<Cancelled>("Training stopped after step {}.{}", step_, what_is_kept());
    }
  }

  /// A step looks only at its loss, which a bad gradient spoils one step later. This closes that gap before
  /// anything is saved, at no cost to the steps between.
  void check_finite() const {
    const NamedArrays parameters = learner_->parameters();
    const auto check = [&](const std::string& name, const Array& x, bool may_be_infinite) {
      if (!is_floating(x.dtype()) || !any(may_be_infinite ? isnan(x) : ~isfinite(x)).item<bool>()) return;
      diverged(fmt::format("\"{}\" is not finite after step {}", name, step_));
    };
    // What is not trained may be infinite on purpose, as a mask or a running maximum is.
    for (const auto& [name, x] : learner_->weights()) check(name, x, !parameters.contains(name));
    for (const auto& [name, x] : learner_->optimizer_state()) check(name, x, false);
  }

  /// Finite weights can still give a loss that is not. If they were just saved, a resume must not start
  /// there.
  void check_loss(double loss, std::string_view which, std::int64_t step) {
    if (std::isfinite(loss)) return;
    if (folder_ && saved_step_ == step_) saved_step_ = folder_->retreat_from(step_);
    diverged(fmt::format("the {} step {} is {}", which, step, loss));
  }

  [[noreturn]] void diverged(std::string_view symptom) const {
    fail<Diverged>("{}. Lower the learning rate, or check the data.{}", symptom, what_is_kept());
  }

  [[nodiscard]] std::string what_is_kept() const {
    if (!saved_step_) return "";
    return fmt::format(" {} keeps the checkpoint of step {}.", options_.out.string(), *saved_step_);
  }

  TrainerOptions options_;
  std::int64_t total_steps_;
  std::optional<RunFolder> folder_;
  Metadata identity_;
  std::unique_ptr<Learner> learner_;
  std::vector<std::function<void(const StepReport&)>> callbacks_;
  std::vector<std::string> paths_;
  BestWeights best_;
  /// Where early stopping ended `fit`, until the next step.
  Arrays final_leaves_;
  std::int64_t step_ = 0;
  std::optional<std::int64_t> saved_step_;
  Clock::time_point saved_at_ = Clock::now();
  bool stopped_ = false;
};

FlatTrainer::FlatTrainer(const FlatModel& model, Objective objective, optim::Optimizer optimizer,
                         TrainerOptions options)
    : state_(std::make_unique<State>(model, std::move(objective), std::move(optimizer), std::move(options))) {
}
FlatTrainer::FlatTrainer(FlatTrainer&& other) noexcept = default;
FlatTrainer& FlatTrainer::operator=(FlatTrainer&& other) noexcept = default;
FlatTrainer::~FlatTrainer() = default;

StepReport FlatTrainer::step() { return state_->step(nullptr); }
TrainingSummary FlatTrainer::fit(const Objective* validation) { return state_->fit(validation); }
void FlatTrainer::on_step(std::function<void(const StepReport&)> callback) {
  state_->on_step(std::move(callback));
}
void FlatTrainer::stop() { state_->stop(); }
void FlatTrainer::save_checkpoint() { state_->save_checkpoint(); }
Arrays FlatTrainer::leaves() const { return copy_of(state_->leaves()); }
EvaluationOptions FlatTrainer::evaluation_options() const { return state_->evaluation_options(); }
std::int64_t FlatTrainer::steps_done() const { return state_->steps_done(); }
std::int64_t FlatTrainer::total_steps() const { return state_->total_steps(); }
int FlatTrainer::shards() const { return state_->shards(); }
std::vector<std::string> FlatTrainer::compile_reasons() const { return state_->learner().compile_reasons(); }

}  // namespace shoal::detail
