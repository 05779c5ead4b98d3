// The training loop. It goes in rounds, each of which a lost worker may cut short, and what the next round is
// follows from the RunState alone. So workers that have copied each other's state are in step again.

#include "shoal/trainer.h"

#include <chrono>
#include <cmath>

#include "base/fail.h"
#include "base/numeric.h"
#include "cluster/collectives.h"
#include "cluster/initialize.h"
#include "cluster/job.h"
#include "cluster/lockstep.h"
#include "shoal/detail/source_progress.h"
#include "train/agreement.h"
#include "train/bottlenecks.h"
#include "train/grace.h"
#include "train/identity.h"
#include "train/replicas.h"
#include "train/run_writer.h"
#include "train/stream_sharing.h"

namespace shoal::detail {
namespace {

using Clock = std::chrono::steady_clock;

constexpr unsigned kStopRequest = 1;
/// From a worker that is about to leave, and from a writer whose interval has passed.
constexpr unsigned kSaveRequest = 2;
constexpr unsigned kPeriodicSaveRequest = 4;

StrategyType strategy_type(const TrainerOptions& options) {
  for (const StrategyMatcher match : registered_strategies()) {
    if (const std::optional<StrategyType> type = match(options)) return *type;
  }
  fail<Error>("the strategy {} is not part of this build.", options.strategy.name());
}

/// The epochs of a stream end when its data does.
std::int64_t last_step(const TrainerOptions& options, const Objective& objective) {
  const std::int64_t planned = shoal::total_steps(options, objective.source.size);
  const std::int64_t all = objective.stream && options.steps == 0 ? kMaxSteps : planned;
  return options.stop_after > 0 ? std::min(all, options.stop_after) : all;
}

}  // namespace

class FlatTrainer::State final : private Replica {
 public:
  State(const FlatModel& model, Objective objective, optim::Optimizer optimizer, TrainerOptions options)
      : options_(complete(
            objective.stream ? fit_to_stream(std::move(options), *objective.stream) : std::move(options),
            objective.source.size)),
        request_(options_.wait.cancellation),
        total_steps_(last_step(options_, objective)),
        stream_(objective.stream),
        inputs_({model, with_fingerprint(std::move(objective)), std::move(optimizer)}) {
    if (Job::current() != nullptr && strategy_type_.grace.count() > 0)
      options_.wait.cancellation = grace_.emplace(request_, strategy_type_.grace).token();
    if (stream_) stream_->begin_run(options_.wait);
    lockstep_.emplace(static_cast<Replica&>(*this), job_identity_of(options_, *inputs_), options_.log,
                      options_.wait);
    lockstep_->synchronize();
    if (stream_) announce_stream(*stream_, options_);
    inputs_.reset();
    reported_ = run_->step() - (run_->is_between_steps() ? 0 : 1);
  }

  StepReport step() {
    for (const std::int64_t before = reports_; reports_ == before || !run_->report();)
      advance(nullptr, /*may_stop=*/false);
    return *run_->report();
  }

  TrainingSummary fit(const Objective* validation) {
    if (stream_ && stream_->is_endless() && total_steps_ == kMaxSteps)
      fail(
          "the dataset repeats for ever, so its first epoch would never end. Set steps, or leave out "
          "`repeat`.");
    stop_wanted_ = false;
    keeps_history_ = true;
    final_leaves_.clear();
    if (options_.patience > 0) {
      if (validation == nullptr)
        fail("patience is set, but there is nothing to validate on. Pass a source to fit.");
      run_->check_monitor(*validation);
      // A cancellation may have cut this step's validation short before the checkpoint was written.
      if (is_due(options_.eval_every) && run_->best().validated < run_->step()) run_->ask_for_validation();
    }
    // In a job, only the writer knows, and the others learn of it on a resume.
    if (process_count() == 1) repeat_lost_validation();
    std::optional<TrainingSummary> summary;
    try {
      while (!is_at_end() || !attempt([&] { conclude(validation, summary); })) {
        is_at_end() ? report() : advance(validation, /*may_stop=*/true);
      }
    } catch (const JobEnded&) {
      // Once the results are written, the others are no longer needed.
      if (!summary) throw;
    }
    run_->set_stopped(false);
    run_->set_out_of_data(false);
    summary->history = history_;
    return *summary;
  }

  void save_checkpoint(RunWriter::Pause pause = RunWriter::Pause::until_written) {
    if (run_->strategy().is_in_parts()) {
      while (!has_just_recovered_ && !attempt([&] { save_together(pause); })) {
      }
      return;
    }
    while (needs_gathering()) attempt([&] { gather(); });
    writer_.save_checkpoint(*run_, pause);
  }

  [[nodiscard]] Evaluation evaluate(const Objective& objective, const EvaluationOptions& how) const {
    return run_->strategy().evaluate(leaves(), objective, how);
  }

  [[nodiscard]] EvaluationOptions evaluation_options() const {
    return {ceil_div(run_->train_step().batches().first_length(), options_.shards),
            options_.devices,
            {options_.wait.timeout, request_}};
  }

  void on_step(std::function<void(const StepReport&)> callback) { callbacks_.push_back(std::move(callback)); }
  void stop() { stop_wanted_ = true; }
  [[nodiscard]] const RunState& run() const { return *run_; }
  [[nodiscard]] Arrays leaves() const {
    return final_leaves_.empty() ? run_->strategy().common_leaves() : final_leaves_;
  }
  [[nodiscard]] std::int64_t total_steps() const {
    return stream_ && total_steps_ == kMaxSteps ? 0 : total_steps_;
  }
  [[nodiscard]] const TrainerOptions& options() const { return options_; }

 private:
  // What Lockstep calls in each new group of workers; see Replica.

  void prepare(bool founding) override {
    const std::optional<Checkpoint> checkpoint = writer_.elect(founding, inputs_ ? &inputs_->model : nullptr);
    const int wanted =
        options_.shards == 0 && checkpoint ? saved_shards(*checkpoint, options_) : options_.shards;
    const JobSize job = agree_on_shards(wanted, /*binding=*/!inputs_, founding, options_);
    const std::string loss_digest = run_ ? "" : choose_layout(*inputs_, job, options_);
    if (founding) agree_on_layout(options_);
    if (checkpoint)
      check_resumable(*checkpoint, options_, run_ ? run_->identity() : identity_of(options_, *inputs_));
    if (!run_) run_.emplace(*inputs_, options_, strategy_type_, total_steps_, loss_digest);
    if (checkpoint && founding) resume(*checkpoint);
  }

  [[nodiscard]] bool is_split() const override { return strategy_type_.splits_state; }
  void deal_out(bool founding) override {
    // Nobody else has the parts of a worker that was lost, so all go back to the newest checkpoint.
    if (const std::optional<Checkpoint> newest = founding ? std::nullopt : writer_.newest())
      run_->restore(*newest);
    run_->deal_out();
    reported_ = run_->step();
    // A lost worker may have cut `save_checkpoint` short, and its replacement would not know to take it up
    // again.
    if (!founding) gather();
  }

  [[nodiscard]] std::int64_t version() const override { return run_->version(); }
  [[nodiscard]] Weights save() const override { return run_->save(); }
  void load(Weights state) override { run_->load(std::move(state)); }
  [[nodiscard]] bool drifts() const override { return run_->strategy().drifts(); }
  [[nodiscard]] std::string position() const override { return fmt::format("step {}", run_->step()); }

  void settle(bool founding) override {
    run_->enter_group(founding);
    writer_.begin(*run_);
    if (run_->strategy().is_in_parts())
      writer_.save_from_parts(*run_, RunWriter::Pause::until_written, [] {});
    has_just_recovered_ = !founding;
    if (RunFolder* folder = writer_.writable(); folder != nullptr && Job::current() != nullptr)
      folder->record_group(run_->step(), process_count(), lockstep_->recoveries());
    bottlenecks_.reset();
    has_requests_ = true;
    // Some may be past this step's checkpoint, and others before it.
    compared_ = run_->step();
  }

  void resume(const Checkpoint& checkpoint) {
    const std::string folder = options_.out.string();
    if (checkpoint.step > total_steps_ && (options_.steps > 0 || options_.epochs > 0)) {
      fail("cannot resume {}: it has done {} steps, and this run ends at {}. Ask for {} or more.", folder,
           checkpoint.step, total_steps_, checkpoint.step);
    }
    try {
      run_->restore(checkpoint);
    } catch (const InvalidArgument& error) {
      fail("cannot resume {}: it has another model or optimizer. {}", folder, error.what());
    }
    if (stream_ && !stream_->is_live() && options_.epochs > 0 && run_->step() > 0 &&
        stream_->epoch(run_->step() - 1) >= options_.epochs) {
      fail("cannot resume {0}: it has begun epoch {1}, and this run ends with {2}. Ask for {1} or more.",
           folder, stream_->epoch(run_->step() - 1) + 1, options_.epochs);
    }
    // The callback that ended a run would end it again at once, and leave the old model.
    const bool was_stopped = writer_.folder()->planned_steps_if_stopped() >= total_steps_;
    const bool has_finished =
        run_->step() >= total_steps_ || was_stopped ||
        (stream_ && !stream_->is_live() && !stream_->fetch(run_->step(), epochs_of_stream()));
    for (const auto& [key, name] : {std::pair{kTracedLoss, "loss"}, {kTracedOptimizer, "optimizer"}}) {
      if (!(is_at_end() || has_finished) ||
          !is_traced_differently(checkpoint.identity, run_->identity(), key))
        continue;
      if (!has_finished) {
        fail(
            "cannot resume {}: it stopped early after step {}, with another {} or schedule. Raise --patience "
            "or set it to 0, or "
            "start again with --overwrite (overwrite=True).",
            folder, checkpoint.step, name);
      }
      fail(
          "cannot resume {}: it has finished, with another {} than this run's. Start again with --overwrite "
          "(overwrite=True), "
          "ask for more steps, or train in another folder.",
          folder, name);
    }
    options_.log(fmt::format("Resuming {} after step {}.", folder, checkpoint.step));
    if (is_traced_differently(checkpoint.identity, run_->identity(), kTracedLoss))
      options_.log("warning: the run goes on with another loss than it had so far.");
    repeat_lost_validation();
    if (const std::string processor = options_.devices.front().description();
        checkpoint.processor != processor) {
      options_.log(fmt::format("warning: the run comes from {} and goes on with {}, which {}.",
                               checkpoint.processor, processor,
                               effect_on_rounding(checkpoint.processor, processor)));
    }
  }

  /// A cancellation may have cut this step's validation short.
  void repeat_lost_validation() {
    if (is_due(options_.eval_every) && writer_.folder() && writer_.folder()->lacks_validation(run_->step()))
      run_->ask_for_validation();
  }

  [[nodiscard]] bool is_due(std::int64_t every) const { return every > 0 && run_->step() % every == 0; }

  [[nodiscard]] bool is_at_end() const {
    return run_->is_between_steps() && (run_->step() >= total_steps_ || run_->stopped() ||
                                        run_->out_of_data() || run_->out_of_patience());
  }

  /// See `Lockstep::attempt`. If the run has to end, it saves what it can first.
  bool attempt(FunctionRef<void()> round) {
    try {
      return lockstep_->attempt(round);
    } catch (const Cancelled&) {
      run_->roll_back_to_snapshot();
      writer_.save_checkpoint(*run_);
      fail<Cancelled>("Training stopped after step {}.{}", run_->step(), writer_.what_is_kept());
    } catch (const JobEnded& end) {
      run_->roll_back_to_snapshot();
      writer_.save_checkpoint(*run_);
      fail<JobEnded>("{}{} Start the job again with --resume.", end.what(),
                     writer_.what_is_kept(/*job_has_ended=*/true));
    }
  }

  /// One round: a validation or a merge if one is due, and otherwise a vote and a step.
  void advance(const Objective* validation, bool may_stop) {
    attempt([&] {
      if (run_->needs_validation() && !run_->needs_merge()) {
        const std::optional<Evaluation> scores = try_to_validate(validation);
        if (RunFolder* folder = writer_.writable(); folder != nullptr && scores)
          folder->record_late(run_->step(), *scores);
        return run_->finish_validation(scores);
      }
      const Clock::time_point start = Clock::now();
      const double waited = traffic_counters().seconds_waited;
      run_->needs_merge() ? run_->merge() : train(validation != nullptr, may_stop);
      step_seconds_ += std::chrono::duration<double>(Clock::now() - start).count();
      waiting_seconds_ += traffic_counters().seconds_waited - waited;
    });
    report();
  }

  void train(bool validates, bool may_stop) {
    if (options_.wait.cancellation.cancelled()) throw Cancelled("cancelled");
    const bool carries_vote =
        process_count() > 1 && run_->strategy().carries_vote() && !has_requests_ && !may_wait_for_data();
    if (carries_vote) {
      lockstep_->cast_vote(fmt::format("the vote after step {}", run_->step()), own_requests(may_stop));
      if (!has_batch(may_stop)) {
        has_requests_ = consider(lockstep_->count_votes()) != 0;
        return;
      }
    } else if (run_->strategy().meets_after(run_->step()) && (!vote(may_stop) || !has_batch(may_stop))) {
      return;
    }
    const auto begin_update = [&] {
      has_just_recovered_ = false;
      if (RunFolder* folder = writer_.writable()) folder->mark_unfinished();
      final_leaves_.clear();
    };
    if (!carries_vote) begin_update();
    // Only a stop cannot wait. All other requests are put to a vote of their own, before the next step.
    const auto may_update = [&] {
      const unsigned requests = consider(lockstep_->count_votes());
      has_requests_ = requests != 0;
      if ((requests & kStopRequest) == 0) begin_update();
      return (requests & kStopRequest) == 0;
    };
    const std::optional<double> loss =
        carries_vote ? run_->train(validates, may_update) : run_->train(validates);
    if (loss && !std::isfinite(*loss))
      writer_.check_loss(*run_, *loss, fmt::format("loss of step {}", run_->step() + 1));
  }

  /// A request to stop must not wait for a batch that may never come.
  [[nodiscard]] bool may_wait_for_data() const {
    return stream_ && (stream_->is_live() || stream_->has_generator());
  }

  /// 0 if the steps decide.
  [[nodiscard]] std::int64_t epochs_of_stream() const {
    return options_.steps > 0 ? 0 : std::max<std::int64_t>(options_.epochs, 1);
  }

  /// Whether there is data for the next step. Only a stream's can end.
  bool has_batch(bool may_stop) {
    if (!stream_ || share_batch(*stream_, run_->step(), may_stop ? epochs_of_stream() : 0, options_.wait))
      return true;
    if (!may_stop) fail<OutOfRange>("the dataset has ended after step {}.", run_->step());
    if (process_index() == 0 &&
        (options_.steps > 0 || stream_->epoch(run_->step() - 1) + 1 < options_.epochs))
      options_.log(fmt::format(
          "warning: the dataset gives nothing more after step {}, so the run ends there.", run_->step()));
    run_->set_out_of_data(true);
    if (run_->report() && !writer_.is_logged(*run_->report(), /*is_last=*/false))
      record(*run_->report(), /*is_last=*/true);
    return false;
  }

  [[nodiscard]] unsigned own_requests(bool may_stop) const {
    return (may_stop && stop_wanted_ ? kStopRequest : 0) |
           (writer_.wants_checkpoint() ? kPeriodicSaveRequest : 0);
  }

  /// Gives all their requests.
  unsigned consider(const std::vector<Lockstep::Vote>& votes) {
    if (const auto advice = bottlenecks_.consider(votes); advice && process_index() == 0)
      options_.log(*advice);
    return all_requests(votes);
  }

  /// Whether the workers go on to the next step.
  bool vote(bool may_stop) {
    const bool leaving = request_.cancelled();
    const std::vector<Lockstep::Vote> votes =
        lockstep_->poll(fmt::format("the vote after step {}", run_->step()),
                        own_requests(may_stop) | (leaving ? kSaveRequest : 0));
    if (votes.empty()) return false;
    const unsigned requests = consider(votes);
    if ((requests & kSaveRequest) != 0) {
      save_together(RunWriter::Pause::until_written);
    } else if ((requests & kPeriodicSaveRequest) != 0) {
      if (!compare_weights()) return false;
      save_together(RunWriter::Pause::briefly);
    }
    run_->set_stopped((requests & kStopRequest) != 0);
    has_requests_ = run_->stopped();
    if (leaving && !run_->stopped()) throw Cancelled("cancelled");
    return !run_->stopped();
  }

  /// Keeps a copy that has gone bad out of checkpoints and results. False if the round has to return.
  bool compare_weights() {
    if (run_->strategy().is_in_parts())
      check_replicas(run_->train_step().leaves(), run_->step(), options_.wait);
    if (!drifts() && !lockstep_->compare_copies(run_->train_step().weights())) return false;
    compared_ = run_->step();
    return true;
  }

  [[nodiscard]] bool needs_gathering() const { return run_->needs_gathering(writer_.job_has_folder()); }
  void gather() {
    if (needs_gathering()) run_->gather(writer_.folder().has_value());
  }

  void save_together(RunWriter::Pause pause) {
    if (run_->strategy().is_in_parts()) {
      // After a checkpoint that it has waited for, the program may read the weights, or end.
      return writer_.save_from_parts(*run_, pause, [&] {
        if (pause == RunWriter::Pause::until_written) gather();
      });
    }
    gather();
    writer_.save_checkpoint(*run_, pause);
  }

  void record(const StepReport& done, bool is_last) {
    writer_.record(*run_, is_last);
    // A job may have gone back to a checkpoint, and take steps again.
    while (!history_.empty() && history_.back().step >= done.step) history_.pop_back();
    if (keeps_history_ && writer_.is_logged(done, is_last)) history_.push_back(done);
  }

  /// Logs a step that is done, here or by another worker, saves it if that is due, and calls the callbacks.
  void report() {
    if (!run_->is_between_steps() || std::exchange(reported_, run_->step()) == run_->step()) return;
    // A step that comes from a checkpoint was reported before.
    if (!run_->report()) return;
    ++reports_;
    const StepReport done = *run_->report();
    record(done, done.step == total_steps_);
    // Saving may form a new group, which may bring the next step or go back to a checkpoint.
    if (is_due(options_.checkpoint_every)) {
      while (compared_ != run_->step()) attempt([&] { compare_weights(); });
      save_checkpoint(RunWriter::Pause::briefly);
    }
    if (!run_->report()) return;
    for (const auto& callback : callbacks_) callback(done);
  }

  [[nodiscard]] Evaluation validate(Objective validation) const {
    if (process_index() == 0)
      validation.source = with_progress(
          std::move(validation.source), "Validating", options_.log,
          options_.mesh.splits_state() ? std::min(options_.mesh.data, process_count()) : process_count());
    EvaluationOptions how = evaluation_options();
    how.wait = options_.wait;
    how.all_processes = true;
    return evaluate(validation, how);
  }

  /// Nothing if it is cancelled, so that the step is still reported. Whatever comes next stops the run.
  [[nodiscard]] std::optional<Evaluation> try_to_validate(const Objective* validation) const {
    try {
      return validation != nullptr ? std::optional(validate(*validation)) : std::nullopt;
    } catch (const Cancelled&) {
      return std::nullopt;
    }
  }

  /// The last round, which can be repeated. Sets `written` once the results are in the folders.
  void conclude(const Objective* validation, std::optional<TrainingSummary>& written) {
    final_leaves_.clear();
    if (!compare_weights()) return;
    save_together(RunWriter::Pause::until_written);
    if (!writer_.job_has_folder() && run_->strategy().is_readable()) writer_.check_finite(*run_);
    // Early stopping ends with the best weights anyway.
    if (options_.patience == 0) writer_.check_extension(*run_);
    const TrainStep& train_step = run_->train_step();
    TrainingSummary summary{run_->step(), train_step.batches().examples_before(run_->step())};
    if (run_->report() && validation != nullptr) summary.validation = run_->report()->validation;
    if (validation != nullptr && !summary.validation) {
      if (options_.wait.cancellation.cancelled()) throw Cancelled("cancelled");
      summary.validation = validate(*validation);
    }
    if (summary.validation && summary.validation->count > 0)
      writer_.check_loss(*run_, summary.validation->loss,
                         fmt::format("validation loss after step {}", run_->step()));
    if (options_.patience > 0) {
      // The last step competes too, but off the record, since a longer run would not have validated it.
      const BestWeights best = run_->best_given(*summary.validation);
      if (best.arrays.empty())
        fail<Diverged>("no validation gave a finite {}. Check that metric, or follow another.",
                       options_.monitor.empty() ? "loss" : options_.monitor);
      final_leaves_ = train_step.select_leaves(best.arrays);
      summary.best_step = best.step;
      if (best.step != run_->step()) summary.validation = validate(*validation);
    }
    const NamedArrays weights = train_step.name_leaves(leaves());
    const std::vector<Lockstep::Vote> votes = lockstep_->poll(
        "the end of training with weights " + lockstep_->checksum_of_copies(weights), 0, /*admits=*/false);
    summary.workers = process_count();
    summary.recoveries = lockstep_->recoveries();
    summary.bytes_sent = lockstep_->bytes_sent();
    summary.input_seconds = train_step.input_seconds();
    summary.waiting_seconds = waiting_seconds_;
    summary.compute_seconds = std::max(0.0, step_seconds_ - summary.input_seconds - waiting_seconds_);
    run_->strategy().summarize(summary);
    const std::vector<Note> times = gather_notes(
        "sharing the times", {summary.input_seconds, summary.waiting_seconds, summary.compute_seconds},
        options_.wait);
    for (std::size_t i = 0; i < times.size(); ++i)
      summary.worker_times.push_back({votes[i].rank, times[i][0], times[i][1], times[i][2]});
    writer_.save_results(run_->to_store(weights), summary,
                         run_->stopped() ? std::optional(total_steps_) : std::nullopt);
    written = summary;
    // If a writer has died meanwhile, another takes its place.
    lockstep_->poll("the end of the run", 0, /*admits=*/false);
    lockstep_->finish();
  }

  TrainerOptions options_;
  /// The user's token. With a grace period, that of `options_` is cancelled a while after it.
  CancellationToken request_;
  std::optional<GracePeriod> grace_;
  std::int64_t total_steps_;
  /// Null if the data is a source.
  std::shared_ptr<BatchStream> stream_;
  StrategyType strategy_type_ = strategy_type(options_);
  /// Only during the constructor. The RunState is made from them once the workers have agreed on the shards.
  std::optional<TrainingInputs> inputs_;
  RunWriter writer_{options_};
  BottleneckDetector bottlenecks_{strategy_type_};
  std::optional<RunState> run_;
  std::optional<Lockstep> lockstep_;
  std::vector<std::function<void(const StepReport&)>> callbacks_;
  /// The best weights, with which early stopping ended `fit`. The next step drops them.
  Arrays final_leaves_;
  /// The last step that was reported, and how many have been.
  std::int64_t reported_ = 0, reports_ = 0;
  /// A loop around `step` keeps no history, since it may run for ever.
  std::vector<StepReport> history_;
  bool keeps_history_ = false, stop_wanted_ = false;
  // These two are the same on all workers: whether the next vote needs a meeting of its own, and the last
  // step after which the weights were compared.
  bool has_requests_ = true;
  std::int64_t compared_ = 0;
  /// From a recovery to the next step. The state is then saved, and a replacement may be at another line of
  /// the program than the others, so `save_checkpoint` must make no collective.
  bool has_just_recovered_ = false;
  double step_seconds_ = 0, waiting_seconds_ = 0;
};

FlatTrainer::FlatTrainer(const FlatModel& model, Objective objective, optim::Optimizer optimizer,
                         TrainerOptions options) {
  join_launched_job(options.log, options.wait.cancellation);
  state_ = std::make_unique<State>(model, std::move(objective), std::move(optimizer), std::move(options));
}
FlatTrainer::FlatTrainer(FlatTrainer&& other) noexcept = default;
FlatTrainer& FlatTrainer::operator=(FlatTrainer&& other) noexcept = default;
FlatTrainer::~FlatTrainer() = default;

StepReport FlatTrainer::step() { return state_->step(); }
TrainingSummary FlatTrainer::fit(const Objective* validation) { return state_->fit(validation); }
void FlatTrainer::on_step(std::function<void(const StepReport&)> callback) {
  state_->on_step(std::move(callback));
}
void FlatTrainer::stop() { state_->stop(); }
void FlatTrainer::save_checkpoint() { state_->save_checkpoint(); }
Arrays FlatTrainer::leaves() const { return copy_of(state_->leaves()); }
Evaluation FlatTrainer::evaluate(const Objective& objective) const {
  return state_->evaluate(objective, evaluation_options());
}
EvaluationOptions FlatTrainer::evaluation_options() const { return state_->evaluation_options(); }
std::int64_t FlatTrainer::steps_done() const { return state_->run().step(); }
std::int64_t FlatTrainer::total_steps() const { return state_->total_steps(); }
int FlatTrainer::shards() const { return state_->options().shards; }
bool FlatTrainer::remat() const { return state_->options().remat; }
std::vector<std::string> FlatTrainer::compile_reasons() const {
  return state_->run().strategy().compile_reasons();
}

}  // namespace shoal::detail
