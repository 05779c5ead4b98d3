#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "base/function_ref.h"
#include "runtime/program.h"
#include "shoal/jit.h"
#include "shoal/shard_sum.h"
#include "spmd/whole_step.h"
#include "step/batches.h"
#include "step/conversions.h"
#include "step/options.h"
#include "step/shard_loss.h"
#include "step/shard_prefetcher.h"
#include "transform/signature_cache.h"

namespace shoal::detail {

/// The weights and the optimizer's state, and the compiled step that changes them.
class TrainStep {
 public:
  /// What a shard adds to its step. The sum of these over all shards is all that the update needs.
  struct Sums {
    /// The quotient of the first two is the loss. `examples` counts the rows.
    Array loss, count, examples{};
    /// One for each parameter.
    Arrays gradients{};
    /// For each leaf that the loss assigns, its StateTerm.
    Arrays state{};
    /// The sum and the count of each metric that a step reports.
    Arrays metrics{};
    SHOAL_FIELDS(loss, count, examples, gradients, state, metrics)
  };

  /// Some consecutive rows of a step's batch.
  struct Shard {
    Arrays examples;
    /// u32 [3]: the step, the place of the first example in its batch, and the length of that batch.
    Array origin;
    /// See LossInputs.
    Arrays totals{};
    SHOAL_FIELDS(examples, origin, totals)
  };

  /// Whether the variables take memory from the start. Deferred ones are for a mesh to place, or for a plan.
  enum class Allocation : std::uint8_t { eager, deferred };

  /// `options.shards` is positive. The model's arrays are copied, never donated.
  TrainStep(const TrainingInputs& inputs, const TrainerOptions& options, Allocation allocation);
  // The compiled functions point at this object.
  TrainStep(const TrainStep&) = delete;
  TrainStep& operator=(const TrainStep&) = delete;

  /// The first pass, for a loss that needs totals of the whole batch. With the strategy sync, all workers
  /// share it.
  void sum_totals(std::int64_t step);
  /// A shard without totals.
  [[nodiscard]] Shard load(std::int64_t step, RowRange rows) const;
  /// A shard of the step that is being taken, with the last totals. It is timed, and may have been read
  /// ahead.
  [[nodiscard]] Shard read_shard(std::int64_t step, RowRange rows);
  /// One shard's sums without its gradients. Call it in a trace.
  [[nodiscard]] Sums forward(const Arrays& model, const Shard& shard) const;

  /// The sums of the whole batch of `step`, counted from 0. All workers share the work, and get the result.
  [[nodiscard]] Sums sums(std::int64_t step);
  /// The sums of this worker's even part of that batch, with no exchange.
  [[nodiscard]] Sums own_sums(std::int64_t step);
  /// The sums of any rows of that batch, for other weights, with no exchange.
  [[nodiscard]] Sums sums_at(const Arrays& leaves, std::int64_t step, RowRange rows);
  /// The loss, and the metrics if `sums` has them.
  [[nodiscard]] Evaluation figures_of(const Sums& sums) const;
  /// From the leaves of Sums without gradients.
  [[nodiscard]] Sums unflatten_sums(const Arrays& leaves) const { return tree_unflatten(sums_like_, leaves); }
  /// Takes the optimizer's step. It cannot be cancelled, since it writes over the weights.
  void apply(const Sums& sums);
  /// Whether a step is one shard on one GPU, with nothing to exchange.
  [[nodiscard]] bool runs_at_once() const;
  /// For such a step: `sums`, and `apply` if the loss is finite, without the host in between.
  Evaluation train_at_once(std::int64_t step);

  [[nodiscard]] const Batches& batches() const { return batches_; }

  // The arrays that these three give share memory that the next step takes over.
  [[nodiscard]] const Arrays& leaves() const { return variables_.model; }
  [[nodiscard]] NamedArrays weights() const;
  [[nodiscard]] NamedArrays optimizer_state() const;

  // By leaf of the model: whether the optimizer changes it, which makes it a parameter, and whether the loss
  // does, which makes it state.
  [[nodiscard]] const Mask& trained() const { return trained_; }
  [[nodiscard]] const Mask& assigned() const { return assigned_; }
  /// How the shards' values of an assigned leaf are joined.
  [[nodiscard]] RowJoin::Kind join_of(std::size_t leaf) const { return loss_like_.state.at(leaf).join; }
  /// The paths of the leaves that never change.
  [[nodiscard]] std::vector<std::string> fixed_paths() const;
  // Between the model's leaves and their paths.
  [[nodiscard]] NamedArrays name_leaves(const Arrays& leaves) const;
  [[nodiscard]] NamedArrays name_parameters(const Arrays& parameters) const;
  [[nodiscard]] Arrays select_leaves(const NamedArrays& weights) const;

  // The variables are the model's leaves and then the optimizer's. Meshes and servers update them elsewhere.
  [[nodiscard]] Arrays variables() const { return tree_leaves(variables_); }
  void set_variables(Arrays variables) { variables_ = tree_unflatten(variables_, std::move(variables)); }

  // The step as graphs, for meshes and plans. A shard is flat here.
  /// The types of a shard of that many examples.
  [[nodiscard]] Types shard_types(std::int64_t rows) const;
  /// The graph of `function`, whose inputs are the model's leaves and then the shard.
  [[nodiscard]] GraphPtr trace_shard(
      const Types& shard, FunctionRef<Arrays(const Arrays& model, const Arrays& shard)> function) const;
  /// From those inputs to the leaves of Sums.
  [[nodiscard]] GraphPtr gradient_graph(const Types& shard) const;
  /// See `spmd::WholeStep::update`.
  [[nodiscard]] GraphPtr update_graph() const;
  /// The result refers to this object.
  [[nodiscard]] spmd::WholeStep whole_step() const;

  void set_leaves(Arrays leaves) { variables_.model = std::move(leaves); }
  /// Takes the arrays over. Throws, naming the difference, unless they are built like the present ones.
  void restore(const NamedArrays& weights, const NamedArrays& optimizer_state);

  [[nodiscard]] std::vector<std::string> compile_reasons() const;
  /// How long the thread that trains has spent on reading examples.
  [[nodiscard]] double input_seconds() const { return input_seconds_; }

 private:
  /// Flat, because every step walks it.
  struct Variables {
    Arrays model, optimizer;
    SHOAL_FIELDS(model, optimizer)
  };

  using Differentiate = ShardSum<std::function<Sums(const Arrays&, const Shard&)>>;

  /// Whether the one device is a GPU without a limit on its memory, which a plan would have filled.
  [[nodiscard]] bool has_lone_gpu() const;
  void assign_roles();
  /// Reads the leaves that are deferred. Those that never change go to a GPU now, as no update takes them
  /// there.
  void settle_model();
  [[nodiscard]] LossInputs loss_inputs(const Shard& shard) const;
  [[nodiscard]] Sums sums_of(const ShardLoss& loss, std::int64_t rows) const;
  [[nodiscard]] Sums differentiate(const Arrays& model, const Shard& shard) const;
  [[nodiscard]] Sums sum_rows(const Differentiate& sum, const Arrays& leaves, std::int64_t step,
                              RowRange rows);
  /// Gradients are divided by this before they are rounded, which keeps their sum within the range of f16.
  [[nodiscard]] double rounding_unit() const;
  [[nodiscard]] Variables updated(Variables variables, const Sums& sums) const;
  /// By variable.
  [[nodiscard]] Mask changing_variables() const;
  /// From the variables and a flat shard to those that change, the fault of any label, and the leaves of Sums
  /// without gradients.
  [[nodiscard]] Program compile_at_once(const Types& shard) const;

  Objective objective_;
  optim::Optimizer optimizer_;
  Batches batches_;
  Allocation allocation_;
  LossSetting setting_;
  std::vector<std::string> optimizer_paths_;
  // What a trace of the whole first batch showed. Of their arrays, only the types count.
  Shard shard_like_;
  ShardLoss loss_like_;
  Sums sums_like_;
  Mask trained_, assigned_;
  /// The metrics that a step reports: those that its shards give exactly.
  std::vector<std::string> metrics_;
  Variables variables_;
  ShardSumOptions sharding_;
  /// How the shards' gradients are rounded before they are summed.
  GradientCompression::Kind rounding_;
  Differentiate sum_;
  /// By the number of workers.
  std::map<int, Differentiate> own_sums_;
  ShardSum<std::function<Arrays(const Arrays&, const Shard&)>> first_pass_;
  Arrays totals_;
  /// What the first pass has read, by step and rows, so that the second need not read it again.
  std::map<std::array<std::int64_t, 3>, Shard> kept_shards_;
  std::mutex kept_shards_mutex_;
  double input_seconds_ = 0;
  std::thread::id trainer_thread_ = std::this_thread::get_id();
  Transformed<std::function<Variables(const Variables&, const Sums&)>, Jit> update_;
  SignatureCache<Program> at_once_;
  /// Only with a lone GPU. Its threads use the members above.
  std::optional<ShardPrefetcher> prefetcher_;
};

}  // namespace shoal::detail
