#pragma once

// Training whose result is a function of model, data, seed, batch and shards alone. On a mesh that splits the
// model, it depends on that mesh too, by rounding.

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "shoal/cancellation.h"
#include "shoal/data.h"
#include "shoal/detail/batch_stream.h"
#include "shoal/detail/listed_fields.h"
#include "shoal/evaluation.h"
#include "shoal/mesh.h"
#include "shoal/nn.h"
#include "shoal/optim.h"
#include "shoal/run.h"
#include "shoal/save_model.h"
#include "shoal/shard_sum.h"

namespace shoal {

/// How the processes of a job work together.
enum class TrainingStrategy : std::uint8_t {
  /// All take every step together.
  sync,
  /// Each trains on its own, and they average now and then.
  local,
  /// "ps-async" and "ps-sync": the job's parameter servers take the steps.
  ps_async,
  ps_sync,
};
const EnumNames& names_of(TrainingStrategy);

/// How gradients travel between workers. It is given as text, and throws InvalidArgument for any but these:
///
///     "none"           In full precision.
///     "fp16", "bf16"   Rounded to 16 bits.
///     "topk:0.01"      Only that fraction of the elements, the largest in magnitude.
///     "powersgd:4"     Each matrix as two factors of that rank.
class GradientCompression {
 public:
  enum class Kind : std::uint8_t { none, fp16, bf16, topk, powersgd };

  GradientCompression() = default;
  GradientCompression(const char* text) : GradientCompression(std::string(text)) {}
  GradientCompression(const std::string& text);

  [[nodiscard]] Kind kind() const { return kind_; }
  /// The fraction of top-k, or the rank of PowerSGD.
  [[nodiscard]] double amount() const { return amount_; }
  /// As it was given. A resume compares it.
  [[nodiscard]] const std::string& text() const { return text_; }
  /// Whether a worker adds what it left out of one gradient to its next.
  [[nodiscard]] bool has_error_feedback() const { return kind_ == Kind::topk || kind_ == Kind::powersgd; }

  friend bool operator==(const GradientCompression&, const GradientCompression&) = default;
  friend Setting to_setting(const GradientCompression& field) { return field.text_; }
  friend void parse_setting(const GivenSetting& given, GradientCompression& field) {
    field = to_string(given.value);
  }

 private:
  Kind kind_ = Kind::none;
  double amount_ = 0;
  std::string text_ = "none";
};

/// For the strategy "local".
struct LocalOptions {
  /// Steps between two averages. Raise it to send less, at some cost in accuracy. Default: 16.
  std::int64_t steps = 16;
  /// The workers' mean change is the gradient of an outer step with Nesterov momentum. With many `steps`, try
  /// a rate of 0.7 and a momentum of 0.9. Default: 1 and 0, which give the plain average.
  double outer_learning_rate = 1;
  double outer_momentum = 0;
};

/// For the strategies "ps-async" and "ps-sync".
struct ParameterServerOptions {
  /// ps-async: a gradient is refused if more updates than this came after its weights. Set it if slow workers
  /// disturb the loss. Default: -1, no bound.
  std::int64_t max_staleness = -1;
  /// ps-sync: a step takes a gradient from all workers but this many. Raise it if workers stall at random.
  /// Default: 0.
  int backups = 0;
  /// How many servers hold each shard of the weights. With 2, the loss of a server loses no update.
  /// Default: 1.
  int replicas = 1;
  /// Steps between snapshots, where workers meet, join and take the whole state from the servers. Lower it to
  /// repeat less work after a server is lost. Default: 200.
  std::int64_t snapshot_every = 200;
};

struct TrainerOptions {
  // What the run computes, and on which devices.

  /// Examples per step, over all devices and workers. The last batch of an epoch is short. A Dataset brings
  /// its own batches. Default: 32.
  std::int64_t batch = 32;
  /// How many parts a batch is cut into. Equal shards give the same bits on any devices. Raise it if the
  /// activations do not fit, or to let work move away from slow workers. Setting it also asks for a loss
  /// whose rows meet to be computed for each shard, where the Trainer would otherwise use one shard.
  ///
  /// Default: 0. A resume then keeps the run's shards. A new run takes 1, 2, 4 or 8 on CPUs, by the model and
  /// the batch alone, and one for each GPU; only more workers, a mesh or a limit on memory raise that.
  int shards = 0;
  /// The fewest examples in a shard, when the Trainer chooses `shards`. Lower it if one example is much work,
  /// as a long sequence is. Default: 0, which is 32, or on CPUs fewer if the traced loss shows such examples.
  std::int64_t min_shard_examples = 0;
  /// How long `fit` trains, in steps or in passes over the data. Set one of the two. Default: one epoch.
  std::int64_t steps = 0;
  std::int64_t epochs = 0;
  /// Makes `fit` end after this step at the latest, while a resume goes on as if it had not. Use it to train
  /// in stages on one schedule, as a sweep does. Default: 0, no limit.
  std::int64_t stop_after = 0;
  /// Decides the order of the examples and the random numbers of training passes, such as dropout's. Change
  /// it for an independent run. Default: 0.
  std::uint64_t seed = 0;
  /// Paths of the parts that never change, for fine-tuning: "encoder" covers "encoder.0.weight". They get no
  /// gradient and no optimizer state. Default: none.
  std::vector<std::string> frozen{};
  /// Trains only the model's adapters of LoRA, and leaves its other arrays out of checkpoints and of the
  /// final weights. A resume takes those from the model that it is given, and refuses other ones. Default:
  /// false.
  bool adapters_only = false;
  /// The devices of this process that train. Name some to leave the others to other work. If their memory is
  /// limited and too small, the Trainer throws before it takes any. Default: all.
  std::vector<Device> devices{};
  /// How the model is split over the devices of the job. Set it when the weights or the optimizer's state do
  /// not fit on one device; `plan` compares the choices. Default: every device has the whole model.
  Mesh mesh{};
  /// Sets `nn::Pass::remat`, which asks the model to compute activations again in the backward pass. That
  /// saves memory, costs time and changes no bit. Default: only if no number of shards fits the memory.
  bool remat = false;

  // What the run keeps and reports.

  /// The run folder, for checkpoints, metrics and the final weights. Default: none, so nothing is written.
  std::filesystem::path out{};
  /// Continues the run in `out`, or starts it if there is none. Set it in a program that may be started
  /// again. Default: false, which refuses a folder that holds a run.
  bool resume = false;
  /// Removes the files of any run in `out`, and starts again. It overrules `resume`. Default: false.
  bool overwrite = false;
  /// Steps between checkpoints. Set it to bound the steps that a crash loses. Default: 0, about once a
  /// minute.
  std::int64_t checkpoint_every = 0;
  /// Steps between the lines of metrics.jsonl. Raise it for runs of very many steps. Default: 1.
  std::int64_t log_every = 1;
  /// Steps between the validations of `fit`. Set it for a curve. Default: 0, which validates at the end, and
  /// with `patience` once an epoch.
  std::int64_t eval_every = 0;
  /// Early stopping: `fit` ends after this many validations without a gain, and its result is the weights
  /// that validated best. Set it if the model overfits. Default: 0, which takes all steps.
  std::int64_t patience = 0;
  /// The figure of a validation that early stopping follows: "loss", "accuracy", or any metric of the loss
  /// with its direction, as in "max:f1" or "min:error". Default: empty, for the loss.
  std::string monitor{};
  /// Describes the model to whoever loads its weights, with which it is saved. It must be the same on a
  /// resume. Default: none.
  Metadata metadata{};
  /// Your own entries for config.toml, such as the learning rate, which reports then show. A resume logs
  /// those that changed. Default: none.
  Settings settings{};
  /// Called by the worker that writes the run folder, when it begins there. Use it to add files of your own.
  std::function<void(const std::filesystem::path& folder, std::int64_t steps_done)> on_begin{};

  /// Takes notes and warnings. Set it to send them elsewhere. Default: standard error.
  Log log{};
  /// Bounds each wait for a device or a worker; raise the time-out for very slow steps. Cancelling the token
  /// makes `step` and `fit` save a checkpoint and throw Cancelled. Default: 30 minutes.
  WaitLimit wait{};

  // How the processes of a job work together; see `distributed::initialize`.

  /// How the workers combine their gradients. Change it only for a slow network or for workers that stall,
  /// since the others give up the same bits. Default: sync.
  NamedEnum<TrainingStrategy> strategy = TrainingStrategy::sync;
  /// Read only by the strategy "local".
  LocalOptions local{};
  /// How gradients travel. Set it when the log says that the network is the limit. Default: "none".
  GradientCompression compress{};
  /// How much of the gradient is sent at a time, while the rest is still computed. Raise it on a network with
  /// a high latency. It changes no bit. Default: 4 MiB.
  std::int64_t bucket_bytes = kDefaultBucketBytes;
  /// Moves shards from slower workers to faster ones, which changes no bit. Turn it off if each worker should
  /// keep to its share of the work. Default: true, unless the devices' memory is limited.
  bool balance = true;
  /// Read only by the strategies "ps-async" and "ps-sync".
  ParameterServerOptions servers{};
};

/// The options that have a name as a flag, a key of config.toml or a keyword in Python.
const SettingsTable<TrainerOptions>& trainer_settings();

struct StepReport {
  /// Steps done and examples seen since the run began, this step included.
  std::int64_t step = 0;
  std::int64_t examples = 0;
  /// Counted from 0.
  std::int64_t epoch = 0;
  /// The mean over the batch, before the update.
  double loss = 0;
  /// Set every `eval_every` steps, unless a cancellation cut it short.
  std::optional<Evaluation> validation{};
  /// The batch's metrics, for a loss that gives them as plain scalars. Parameter servers report none.
  std::map<std::string, double> metrics{};
};

/// Over the whole run.
struct ParameterServerSummary {
  /// Entry s counts the updates whose gradient was s updates old.
  std::vector<std::int64_t> staleness{};
  /// Refused as too old. Their examples were trained on later.
  std::int64_t late_gradients = 0;
  /// Lost with a server, and computed again.
  std::int64_t lost_updates = 0;
};

/// A worker's training steps, split into reading examples, waiting for others, and the rest.
struct WorkerTimes {
  int rank = 0;
  double input_seconds = 0, waiting_seconds = 0, compute_seconds = 0;
};

struct TrainingSummary {
  std::int64_t steps = 0;
  std::int64_t examples = 0;
  /// Of the final weights.
  std::optional<Evaluation> validation{};
  /// With `patience`: the step whose weights are the final ones.
  std::optional<std::int64_t> best_step{};

  // The rest counts from the start of this job, not from that of a run that it resumed.

  /// At the end.
  int workers = 1;
  /// How often the job went on after losing a worker.
  std::int64_t recoveries = 0;
  /// Between all workers.
  std::int64_t bytes_sent = 0;
  /// This worker's; see WorkerTimes.
  double input_seconds = 0, waiting_seconds = 0, compute_seconds = 0;
  /// Of each that was there at the end.
  std::vector<WorkerTimes> worker_times{};

  std::optional<ParameterServerSummary> servers{};
  /// The steps that this Trainer has taken since its first `fit`: every `log_every`, and those that
  /// validated.
  std::vector<StepReport> history{};
};

/// The steps that `fit` takes on that many examples, as a learning-rate schedule needs to know.
std::int64_t total_steps(const TrainerOptions& options, std::int64_t examples);

/// While it lives, SIGINT, SIGTERM and SIGHUP cancel its token instead of ending the process. One at a time.
class StopSignals {
 public:
  StopSignals();
  ~StopSignals();
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;

  [[nodiscard]] const CancellationToken& token() const;
  /// The number of the signal that came, or 0.
  [[nodiscard]] int received() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

namespace detail {

struct FlatModel {
  Arrays leaves;
  std::vector<std::string> paths;
  /// The static values by path, which a resume compares.
  Settings statics;
};

struct StaticsVisitor : PathVisitor {
  template <class T>
  void static_value(const T& value) {
    if constexpr (std::is_floating_point_v<T>) {
      statics[path] = static_cast<double>(value);
    } else if constexpr (std::is_same_v<T, std::string>) {
      statics[path] = value;
    } else {
      statics[path] = static_cast<std::int64_t>(value);
    }
  }

  Settings statics;
};

template <class Model>
FlatModel flatten_model(const Model& model) {
  static_assert(
      lists_all_arrays<Model>(),
      "a struct in this model has a field that its SHOAL_FIELDS leaves out, whose arrays would be neither "
      "trained nor saved. List it, and put its path in `frozen` if it is not to change. If it holds no "
      "arrays, list it in SHOAL_OTHER_FIELDS");
  StaticsVisitor visitor;
  walk(model, visitor);
  return {tree_leaves(model), std::move(visitor.paths), std::move(visitor.statics)};
}

template <class Batch, class Model, class Loss>
Objective stream_objective(const Model& model, Loss loss, const data::Dataset& batches,
                           const WaitLimit& limit) {
  const auto stream = std::make_shared<BatchStream>(batches, limit);
  const auto unflatten = [like = stream->first()](const Arrays& leaves) {
    return batch_like<Batch>(like, leaves);
  };
  return {flatten_loss(model, std::move(loss), unflatten), stream->first_rows(), stream};
}

/// Only declared: its result is the type of a loss's second parameter.
template <class Result, class Model, class Batch, class... Rest>
std::decay_t<Batch> batch_parameter(std::function<Result(Model, Batch, Rest...)> loss);

/// See Trainer.
class FlatTrainer {
 public:
  FlatTrainer(const FlatModel& model, Objective objective, optim::Optimizer optimizer,
              TrainerOptions options);
  FlatTrainer(FlatTrainer&& other) noexcept;
  FlatTrainer& operator=(FlatTrainer&& other) noexcept;
  ~FlatTrainer();

  StepReport step();
  TrainingSummary fit(const Objective* validation);
  void on_step(std::function<void(const StepReport&)> callback);
  void stop();
  void save_checkpoint();
  [[nodiscard]] Arrays leaves() const;
  [[nodiscard]] Evaluation evaluate(const Objective& objective) const;
  [[nodiscard]] EvaluationOptions evaluation_options() const;
  [[nodiscard]] std::int64_t steps_done() const;
  [[nodiscard]] std::int64_t total_steps() const;
  [[nodiscard]] int shards() const;
  [[nodiscard]] bool remat() const;
  [[nodiscard]] std::vector<std::string> compile_reasons() const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace detail

/// Trains any tree of arrays. Use it from one thread at a time.
///
/// The loss is `nn::Loss loss(Model& model, const Batch& batch, nn::Pass& pass)`; the model may be const, and
/// the pass may be left out. It sees one shard of a batch. Leaves that it reassigns, such as running
/// statistics, are state: they get no gradient, and take the value that the whole batch would give them.
///
/// Under `shoal launch` it joins the job by itself. In a job, every process makes the same Trainer and the
/// same calls to `step`, `fit` and `save_checkpoint`. Those go on when a process is lost, and one that comes
/// late starts at the others' step. A mesh that splits the model waits for a replacement instead, and goes
/// back to its newest checkpoint. There, `evaluate` takes all processes too.
template <class Model, class Batch>
class Trainer {
 public:
  /// Opens and locks the run folder, and restores its newest checkpoint on a resume.
  template <class Loss>
  Trainer(const Model& model, Loss loss, optim::Optimizer optimizer, const data::Source<Batch>& source,
          TrainerOptions options = {})
      : like_(detail::skeleton_of(model)),
        loss_(with_pass(std::move(loss))),
        flat_(detail::flatten_model(model), detail::make_objective(like_, loss_, source),
              std::move(optimizer), std::move(options)) {}

  /// Each element of `batches` is the batch of one step, and each pass an epoch. All workers get the same
  /// dataset, and divide each batch among them. Checkpoints hold its position.
  template <class Loss>
  Trainer(const Model& model, Loss loss, optim::Optimizer optimizer, const data::Dataset& batches,
          const TrainerOptions& options = {})
      : like_(detail::skeleton_of(model)),
        loss_(with_pass(std::move(loss))),
        flat_(detail::flatten_model(model),
              detail::stream_objective<Batch>(like_, loss_, batches, options.wait), std::move(optimizer),
              options) {}

  /// Trains on the next batch. Throws Diverged, with the model unchanged, if the loss is not finite.
  StepReport step() { return flat_.step(); }

  /// Takes the remaining steps, then writes a checkpoint, the final weights and the summary.
  TrainingSummary fit() { return flat_.fit(nullptr); }
  TrainingSummary fit(const data::Source<Batch>& validation) {
    const detail::Objective objective = detail::make_objective(like_, loss_, validation);
    return flat_.fit(&objective);
  }
  TrainingSummary fit(const data::Dataset& validation) {
    return fit(data::from_dataset<Batch>(validation, flat_.evaluation_options().wait));
  }

  /// Adds a function to call after each step. It may use the Trainer, except to train or add callbacks.
  void on_step(std::function<void(const StepReport&)> callback) { flat_.on_step(std::move(callback)); }
  /// From a callback: makes `fit` finish now, as if this were the last step.
  void stop() { flat_.stop(); }
  /// For loops around `step`. It does nothing without a run folder.
  void save_checkpoint() { flat_.save_checkpoint(); }

  /// A copy of the current weights, which later steps leave alone. After `fit`, its final weights.
  /// On a mesh they are deferred. If that spans processes, only process 0 can read them, and only right after
  /// `fit` or `save_checkpoint`.
  [[nodiscard]] Model model() const { return tree_unflatten(like_, flat_.leaves()); }

  /// See `shoal::evaluate` and `shoal::predict`. A forward pass takes as many examples as a shard.
  [[nodiscard]] Evaluation evaluate(const data::Source<Batch>& source) const {
    return flat_.evaluate(detail::make_objective(like_, loss_, source));
  }
  template <class Function, class Inputs>
  [[nodiscard]] auto predict(const Function& function, const data::Source<Inputs>& source) const {
    return shoal::predict(model(), function, source, flat_.evaluation_options());
  }

  /// `shoal::save_model` with the current weights.
  template <class Forward, class Inputs>
  void save_model(const std::filesystem::path& folder, const Forward& forward, const Inputs& example,
                  const std::vector<std::string>& labels = {}) const {
    shoal::save_model(folder, model(), forward, example, labels);
  }

  [[nodiscard]] std::int64_t steps_done() const { return flat_.steps_done(); }
  /// Where `fit` ends, or 0 if only the end of a Dataset will tell.
  [[nodiscard]] std::int64_t total_steps() const { return flat_.total_steps(); }
  [[nodiscard]] int shards() const { return flat_.shards(); }
  [[nodiscard]] bool remat() const { return flat_.remat(); }
  /// Why each compilation of the training step was needed: one per shard length, and one for the update.
  [[nodiscard]] std::vector<std::string> compile_reasons() const { return flat_.compile_reasons(); }

 private:
  template <class Loss>
  static auto with_pass(Loss loss) {
    return [loss = std::move(loss)](Model& copy, const Batch& batch, nn::Pass& pass) {
      return detail::call_loss(loss, copy, batch, pass);
    };
  }

  Model like_;
  std::function<nn::Loss(Model&, const Batch&, nn::Pass&)> loss_;
  detail::FlatTrainer flat_;
};

/// A Dataset has no type of batches, so the loss names it.
template <class Model, class Loss>
Trainer(const Model&, Loss, optim::Optimizer, const data::Dataset&, const TrainerOptions& = {})
    -> Trainer<Model, decltype(detail::batch_parameter(std::function(std::declval<Loss>())))>;

}  // namespace shoal
