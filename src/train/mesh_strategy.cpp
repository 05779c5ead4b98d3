#include <algorithm>
#include <cmath>

#include "base/numeric.h"
#include "cluster/collectives.h"
#include "cluster/job.h"
#include "io/file.h"
#include "ops/rules.h"
#include "ops/trace.h"
#include "step/objective.h"
#include "train/mesh_transfer.h"
#include "train/strategy.h"

namespace shoal::detail {
namespace {

using spmd::Runner;

/// Deals the shards [first, first + count) out in runs. A replica whose run is short repeats the first shard.
Runner::Totals run_shards(const Runner& runner, spmd::Programs& programs, const Arrays& placed, int replicas,
                          std::int64_t first, std::int64_t count,
                          FunctionRef<Arrays(std::int64_t shard)> load, const WaitLimit& wait) {
  return runner.run(
      programs, placed, static_cast<int>(ceil_div(count, replicas)),
      [&](int replica, int micro_batch) {
        const RowRange own = even_part(replica, replicas, count);
        const bool counts = own.begin + micro_batch < own.end;
        return Runner::Shard{load(first + (counts ? own.begin + micro_batch : 0)), counts};
      },
      wait);
}

/// Tells apart the first weights of workers that were given other seeds.
double sample_of(const Arrays& leaves) {
  constexpr std::int64_t kElements = 64;
  Checksum checksum;
  for (const Array& leaf : leaves) {
    const ElementRun start{0, std::min(kElements, leaf.size())};
    std::vector<std::byte> bytes(start.count * size_of(leaf.dtype()));
    read_elements(leaf, {&start, 1}, bytes);
    checksum.add(bytes);
  }
  return static_cast<double>(std::stoul(checksum.hex(), nullptr, 16));
}

/// Trains a model whose state is split among the devices of a mesh. After the first step, the TrainStep's
/// variables are held in parts.
class MeshStrategy final : public Strategy {
 public:
  MeshStrategy(TrainStep& train_step, const TrainerOptions& options, std::int64_t total_steps);

  static std::optional<StrategyType> match(const TrainerOptions& options) {
    if (!options.mesh.splits_state()) return std::nullopt;
    // A checkpoint of a large model takes long to write.
    return {{.make = make_strategy<MeshStrategy>, .splits_state = true, .grace = std::chrono::minutes(2)}};
  }

  Evaluation train(std::int64_t step) override;
  [[nodiscard]] Evaluation evaluate(const Arrays& leaves, const Objective& objective,
                                    const EvaluationOptions& options) const override;
  [[nodiscard]] std::vector<std::string> compile_reasons() const override { return programs_.reasons(); }

  [[nodiscard]] bool needs_gathering(bool /*for_checkpoint*/) const override {
    return held_ == Held::in_parts;
  }
  [[nodiscard]] bool is_readable() const override {
    return held_ == Held::whole || held_ == Held::gathered_here;
  }
  [[nodiscard]] bool is_in_parts() const override { return held_ != Held::whole; }
  void gather(BestWeights& best, bool has_folder) override;
  void restore(const Checkpoint& /*checkpoint*/) override { held_ = Held::whole; }
  void deal_out(std::int64_t& step, BestWeights& best) override;

 private:
  /// How this process holds the variables. It has them whole at the start, after `restore`, and when it is
  /// alone. Only the weights are ever gathered.
  enum class Held : std::uint8_t { whole, in_parts, gathered_here, gathered_elsewhere };

  std::shared_ptr<const spmd::Sharding> sharding_;
  spmd::Programs programs_;
  spmd::Runner runner_;
  /// Arrays of the variables' types that take no memory, and throw when they are read.
  Arrays lost_;
  Held held_ = Held::whole;
  int workers_ = process_count();
};

[[maybe_unused]] const bool kHasMeshStrategy = register_strategy(MeshStrategy::match);

MeshStrategy::MeshStrategy(TrainStep& train_step, const TrainerOptions& options, std::int64_t total_steps)
    : Strategy(train_step, options, total_steps),
      sharding_(std::make_shared<spmd::Sharding>(train_step.whole_step(), options.mesh)),
      programs_(*sharding_, options.devices.front().impl().backend(), options.bucket_bytes),
      runner_(sharding_, options.devices) {
  for (const Type& type : sharding_->whole_step().variables) {
    lost_.push_back(
        make_deferred(type, [](std::span<const ElementRun> /*runs*/, std::span<std::byte> /*destination*/) {
          fail<Error>("the weights were lost in a step that failed. Resume from a checkpoint.");
        }));
  }
}

Evaluation MeshStrategy::train(std::int64_t step) {
  // A step that fails may leave parts too.
  if (process_count() > 1) held_ = Held::in_parts;
  const std::int64_t rows = train_step_.batches().length(step);
  const std::int64_t shards = std::min<std::int64_t>(options_.shards, rows);
  train_step_.sum_totals(step);
  Arrays variables = runner_.place(train_step_.variables());
  Runner::Totals totals = run_shards(
      runner_, programs_, variables, options_.mesh.data, 0, shards,
      [&](std::int64_t shard) {
        return tree_leaves(train_step_.read_shard(step, even_part(shard, shards, rows)));
      },
      options_.wait);
  Evaluation figures = train_step_.figures_of(train_step_.unflatten_sums(totals.sums));
  if (!std::isfinite(figures.loss)) return figures;
  train_step_.set_variables(lost_);
  // It writes over the weights, so it cannot be cancelled.
  train_step_.set_variables(
      runner_.update(programs_, std::move(variables), std::move(totals), {options_.wait.timeout}));
  return figures;
}

Evaluation MeshStrategy::evaluate(const Arrays& leaves, const Objective& objective,
                                  const EvaluationOptions& options) const {
  const std::int64_t size = objective.source.size;
  const std::int64_t passes = ceil_div(size, options.batch);
  const auto load = [&](std::int64_t pass) {
    return read_rows(objective.source, even_part(pass, passes, size));
  };
  const Arrays placed = runner_.place(leaves);
  // The first stage does not wait for the others, so its messages are bounded by taking few passes at a time.
  const std::int64_t round = std::int64_t{options_.mesh.data} * 2 * options_.mesh.pipe;
  return evaluate_by(objective, [&](const ScorePass& score) {
    const auto trace_scores = [&](const Types& shard) { return train_step_.trace_shard(shard, score); };
    spmd::Programs programs(*sharding_, options_.devices.front().impl().backend(), trace_scores,
                            types_of(load(0)));
    Arrays total;
    for (std::int64_t first = 0; first < passes; first += round) {
      const Arrays sums = run_shards(runner_, programs, placed, options_.mesh.data, first,
                                     std::min(round, passes - first), load, options.wait)
                              .sums;
      total = total.empty() ? sums : tree_map(std::plus(), total, sums);
    }
    return total;
  });
}

void MeshStrategy::gather(BestWeights& best, bool has_folder) {
  // Process 0 uses the final weights, also without a folder.
  const bool receives = has_folder || process_index() == 0;
  const auto gathered = [&](const Arrays& arrays) {
    return gather_weights(runner_, arrays, receives, options_.wait);
  };
  train_step_.set_leaves(gathered(train_step_.leaves()));
  if (!best.arrays.empty())
    best.arrays = train_step_.name_leaves(gathered(train_step_.select_leaves(best.arrays)));
  held_ = receives ? Held::gathered_here : Held::gathered_elsewhere;
}

void MeshStrategy::deal_out(std::int64_t& step, BestWeights& best) {
  if (process_count() != workers_)
    fail<JobEnded>("the mesh needs {} workers, and has {}.", workers_, process_count());
  if (workers_ == 1) return;
  const auto compare = [&](const Note& own) { return gather_notes("comparing states", own, options_.wait); };
  const std::vector<Note> states = compare(
      held_ == Held::whole ? Note{static_cast<double>(step), sample_of(train_step_.leaves())} : Note{-1});
  const auto leader = static_cast<int>(
      std::ranges::max_element(states, {}, [](const Note& note) { return note[0]; }) - states.begin());
  if (states[leader][0] < 0) fail<JobEnded>("the workers of the mesh lost touch, and none has a checkpoint.");
  if (std::ranges::count(states, states[leader]) == std::ssize(states)) return;

  const Note figures =
      compare({best.loss, static_cast<double>(best.step), static_cast<double>(best.validated)})[leader];
  const auto dealt = [&](const Arrays& arrays) {
    return deal_variables(runner_, arrays, leader, options_.wait);
  };
  if (leader != process_index()) {
    // The old parts make room first.
    train_step_.set_variables(lost_);
    best = {train_step_.weights()};
    held_ = Held::in_parts;
  }
  const Arrays variables = dealt(train_step_.variables());
  best = figures[1] == 0 ? BestWeights()
                         : BestWeights{train_step_.name_leaves(dealt(train_step_.select_leaves(best.arrays))),
                                       figures[0], std::llround(figures[1]), std::llround(figures[2])};
  train_step_.set_variables(variables);
  step = std::llround(states[leader][0]);
  held_ = Held::in_parts;
}

}  // namespace
}  // namespace shoal::detail
