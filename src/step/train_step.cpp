#include "step/train_step.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <functional>
#include <ranges>
#include <thread>
#include <utility>

#include "base/fail.h"
#include "base/numeric.h"
#include "ops/rules.h"
#include "ops/trace.h"
#include "shoal/autodiff.h"
#include "shoal/maps.h"
#include "shoal/math.h"
#include "shoal/processes.h"
#include "shoal/random.h"
#include "step/objective.h"

namespace shoal::detail {
namespace {

/// Sets the keys of training passes apart from those that a model's weights took from the same seed.
constexpr std::int32_t kTrainingStream = 0x7472616e;

NamedArrays by_name(const std::vector<std::string>& names, const Arrays& leaves) {
  NamedArrays named;
  for (std::size_t i = 0; i < names.size(); ++i) named.emplace(names[i], leaves[i]);
  return named;
}

/// Reads deferred arrays into memory that nothing else shares, so that a step can take it over.
void take_memory(Arrays& arrays) {
  for (Array& x : arrays) {
    if (is_read_in_parts(x))
      x = Array::build(x.dtype(), x.shape(), [&](std::span<std::byte> bytes) { x.read(x.dtype(), bytes); });
  }
}

/// See `Shard::origin`.
Array origin_of(std::int64_t step, std::int64_t first_row, std::int64_t length) {
  return array({static_cast<std::uint32_t>(step), static_cast<std::uint32_t>(first_row),
                static_cast<std::uint32_t>(length)});
}

/// With top-k, PowerSGD or local steps, what travels is not a shard's gradient.
GradientCompression::Kind rounding_of(const TrainerOptions& options) {
  const bool rounds = options.strategy == TrainingStrategy::sync && !options.compress.has_error_feedback();
  return rounds ? options.compress.kind() : GradientCompression::Kind::none;
}

ShardSumOptions first_pass_options(ShardSumOptions sharding, const TrainerOptions& options) {
  // Under any other strategy, a worker cannot count on the others in a step.
  sharding.this_process_only = options.strategy != TrainingStrategy::sync;
  sharding.balance = false;
  return sharding;
}

}  // namespace

TrainStep::TrainStep(const TrainingInputs& inputs, const TrainerOptions& options, Allocation allocation)
    : objective_(inputs.objective),
      optimizer_(inputs.optimizer),
      batches_(objective_, options.batch, options.seed),
      allocation_(allocation),
      setting_(training_setting(inputs, options)),
      variables_{copy_of(inputs.model.leaves), {}},
      sharding_{options.shards, options.devices, options.wait, false, options.bucket_bytes, options.balance},
      rounding_(rounding_of(options)),
      sum_(std::bind_front(&TrainStep::differentiate, this), sharding_),
      first_pass_(
          [this](const Arrays& /*none*/, const Shard& shard) {
            return compute_totals(objective_, types_of(leaves()), loss_inputs(shard), setting_);
          },
          first_pass_options(sharding_, options)),
      update_(std::bind_front(&TrainStep::updated, this),
              Jit({.donate_argnums = {0}, .devices = options.devices, .wait = {options.wait.timeout}})) {
  assign_roles();
  if (allocation == Allocation::eager) settle_model();
  const auto start = [&] { return optimizer_.init(name_parameters(selected(variables_.model, trained_))); };
  const optim::State state = allocation == Allocation::eager ? start() : shoal::defer(start);
  optimizer_paths_ = tree_paths(state);
  // A state may hold one array twice, or a parameter itself.
  variables_.optimizer = copy_of(tree_leaves(state));
  // A stream's next batch may be a long wait off, and its own `prefetch` reads ahead.
  if (allocation == Allocation::eager && !objective_.stream && has_lone_gpu()) {
    prefetcher_.emplace([this](std::int64_t step, RowRange rows) { return tree_leaves(load(step, rows)); },
                        batches_, options.devices.front());
  }
}

bool TrainStep::has_lone_gpu() const {
  const Device& first = sharding_.devices.front();
  return sharding_.devices.size() == 1 && !first.impl().is_host() && first.memory().limit == 0;
}

void TrainStep::settle_model() {
  take_memory(variables_.model);
  const Device& device = sharding_.devices.front();
  for (std::size_t i = 0; i < leaves().size() && !device.impl().is_host(); ++i) {
    if (!trained_[i] && !assigned_[i]) variables_.model[i] = shoal::device_put(leaves()[i], device);
  }
}

void TrainStep::assign_roles() {
  shard_like_ = {batches_.read_like_first(), origin_of(0, 0, batches_.first_length())};
  // Tracing shows what the loss assigns without computing anything.
  const auto observe = [&](const Arrays& model, const Shard& shard) {
    loss_like_ = compute_loss(objective_, model, loss_inputs(shard), setting_);
    for (const auto& [name, metric] : loss_like_.metrics) {
      if (metric.obstacle.empty() || sharding_.shards == 1) metrics_.push_back(name);
    }
    sums_like_ = sums_of(loss_like_, row_count(shard.examples));
    // Tracers keep no examples in memory.
    shard_like_ = {shard.examples, shard.origin, loss_like_.totals};
    return sums_like_.loss;
  };
  shoal::graph_text(observe, variables_.model, Shard(shard_like_));
  for (std::size_t i = 0; i < leaves().size(); ++i) {
    assigned_.push_back(loss_like_.state.contains(i));
    trained_.push_back(!setting_.frozen[i] && !assigned_[i] && is_floating(leaves()[i].dtype()));
  }
  if (std::ranges::count(trained_, true) == 0) {
    fail(
        "the model has nothing to train. Leave a floating-point array that is not frozen, and that the loss "
        "does not assign.");
  }
}

TrainStep::Shard TrainStep::load(std::int64_t step, RowRange rows) const {
  const std::int64_t length = batches_.length(step);
  const auto is_extreme = [](const auto& entry) {
    return entry.second.join == RowJoin::Kind::maximum || entry.second.join == RowJoin::Kind::minimum;
  };
  // The shards' extremes are joined through a table with a row for each example of the first batch.
  if (length > setting_.batch && std::ranges::any_of(loss_like_.state, is_extreme)) {
    fail(
        "the batch of step {} has {} rows, and a loss that keeps a maximum or a minimum takes at most the {} "
        "of the "
        "first. Put the largest batch first.",
        step + 1, length, setting_.batch);
  }
  return {batches_.read(step, rows), origin_of(step, rows.begin, length)};
}

LossInputs TrainStep::loss_inputs(const Shard& shard) const {
  const Array key =
      random::fold_in(random::fold_in(random::key(batches_.seed()), kTrainingStream), shard.origin[0]);
  const Array positions = shard.origin[1] + arange(row_count(shard.examples), DType::u32);
  return {shard.examples, shard.origin[2], shard.origin[1], nn::example_keys(key, positions), shard.totals};
}

TrainStep::Sums TrainStep::sums_of(const ShardLoss& loss, std::int64_t rows) const {
  Sums sums{widen(loss.loss.sum), widen(loss.loss.count), full({}, rows)};
  for (const auto& [leaf, state] : loss.state) sums.state.push_back(state.term);
  for (const std::string& name : metrics_) {
    sums.metrics.push_back(widen(loss.metrics.at(name).sum));
    sums.metrics.push_back(widen(loss.metrics.at(name).count));
  }
  return sums;
}

TrainStep::Sums TrainStep::forward(const Arrays& model, const Shard& shard) const {
  const std::int64_t rows = row_count(shard.examples);
  const ShardLoss loss = compute_loss(objective_, model, loss_inputs(shard), setting_);
  const bool lacks_totals = loss_like_.totals.empty() && !loss.totals.empty();
  if (loss_like_.obstacle.empty() && sharding_.shards > 1 && (!loss.obstacle.empty() || lacks_totals)) {
    fail("the loss changes on a shard of {} examples, because {}. Set `shards` to 1.", rows,
         lacks_totals ? "it combines the rows in another way" : loss.obstacle);
  }
  const auto is_alike = [](const auto& a, const auto& b) {
    return a.first == b.first && a.second.term.shape() == b.second.term.shape();
  };
  if (!std::ranges::equal(loss.state, loss_like_.state, is_alike) ||
      !std::ranges::equal(std::views::keys(loss.metrics), std::views::keys(loss_like_.metrics))) {
    fail(
        "on {} examples, the loss has other state or metrics than on the first batch. Make them the same for "
        "all.",
        rows);
  }
  return sums_of(loss, rows);
}

TrainStep::Sums TrainStep::differentiate(const Arrays& model, const Shard& shard) const {
  const auto of_parameters = [&](const Arrays& parameters) {
    const Sums sums = forward(replaced(model, trained_, parameters), shard);
    return std::pair{sums.loss, sums};
  };
  auto [gradients, sums] = shoal::grad(of_parameters)(selected(model, trained_));
  const auto to_sum = [&](const Array& gradient) {
    return rounding_ == GradientCompression::Kind::none
               ? widen(gradient)
               : to_16_bits(widen(gradient) * (1 / rounding_unit()), rounding_, sharding_.shards);
  };
  sums.gradients = tree_map(to_sum, gradients);
  return sums;
}

double TrainStep::rounding_unit() const {
  return rounding_ == GradientCompression::Kind::none
             ? 1
             : static_cast<double>(std::bit_ceil(static_cast<std::uint64_t>(batches_.batch())));
}

TrainStep::Variables TrainStep::updated(Variables variables, const Sums& sums) const {
  const Array scale = rounding_unit() / divisor_of(sums.count, loss_like_.loss.guard);
  const Arrays gradients = tree_map(
      [&](const Array& sum) { return widen(sum) * astype(scale, widen(sum).dtype()); }, sums.gradients);
  const auto [updates, next] =
      optimizer_.update(name_parameters(gradients), by_name(optimizer_paths_, variables.optimizer),
                        name_parameters(selected(variables.model, trained_)));
  variables.optimizer = select_named(optimizer_paths_, variables.optimizer, next);
  for (std::size_t i = 0; i < trained_.size(); ++i) {
    if (trained_[i])
      variables.model[i] = optim::apply_updates(variables.model[i], updates.at(setting_.paths[i]));
  }
  auto term = sums.state.begin();
  for (const auto& [leaf, like] : loss_like_.state)
    variables.model[leaf] = joined_state({*term++, like.join}, sums.examples, type_of(variables.model[leaf]));
  return variables;
}

Evaluation TrainStep::figures_of(const Sums& sums) const {
  // Reading an array in another dtype would bind a kernel at every step.
  const auto value = [](const Array& x) {
    return x.dtype() == DType::f32 ? x.item<float>() : x.item<double>();
  };
  Evaluation figures{.count = value(sums.count)};
  figures.loss = value(sums.loss) / divisor_of(figures.count, loss_like_.loss.guard);
  for (std::size_t i = 0; 2 * i < sums.metrics.size(); ++i) {
    figures.metrics[metrics_[i]] =
        value(sums.metrics[2 * i]) /
        divisor_of(value(sums.metrics[2 * i + 1]), loss_like_.metrics.at(metrics_[i]).guard);
  }
  return figures;
}

void TrainStep::sum_totals(std::int64_t step) {
  if (loss_like_.totals.empty()) return;
  trainer_thread_ = std::this_thread::get_id();
  totals_.clear();
  kept_shards_.clear();
  const auto read_and_keep = [&](RowRange rows) {
    const Shard shard = read_shard(step, rows);
    const std::lock_guard lock(kept_shards_mutex_);
    return kept_shards_[{step, rows.begin, rows.end}] = shard;
  };
  totals_ = shoal::device_get(first_pass_.over_rows(Arrays(), batches_.length(step), read_and_keep));
}

TrainStep::Sums TrainStep::sum_rows(const Differentiate& sum, const Arrays& leaves, std::int64_t step,
                                    RowRange rows) {
  trainer_thread_ = std::this_thread::get_id();
  sum_totals(step);
  return sum.over_rows(leaves, rows.end - rows.begin, [&](RowRange part) {
    return read_shard(step, {rows.begin + part.begin, rows.begin + part.end});
  });
}

TrainStep::Shard TrainStep::read_shard(std::int64_t step, RowRange rows) {
  if (!totals_.empty()) {
    const std::lock_guard lock(kept_shards_mutex_);
    if (auto kept = kept_shards_.extract({step, rows.begin, rows.end}))
      return {std::move(kept.mapped().examples), kept.mapped().origin, totals_};
  }
  const auto start = std::chrono::steady_clock::now();
  Shard shard = prefetcher_ ? tree_unflatten(Shard{shard_like_.examples, shard_like_.origin},
                                             prefetcher_->take(step, rows))
                            : load(step, rows);
  shard.totals = totals_;
  if (std::this_thread::get_id() == trainer_thread_)
    input_seconds_ += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  return shard;
}

TrainStep::Sums TrainStep::sums(std::int64_t step) {
  return sum_rows(sum_, leaves(), step, {0, batches_.length(step)});
}

TrainStep::Sums TrainStep::own_sums(std::int64_t step) {
  return sums_at(leaves(), step, even_part(process_index(), process_count(), batches_.length(step)));
}

TrainStep::Sums TrainStep::sums_at(const Arrays& leaves, std::int64_t step, RowRange rows) {
  const int workers = process_count();
  ShardSumOptions own = sharding_;
  own.shards = ceil_div(own.shards, workers);
  own.this_process_only = true;
  const Differentiate& sum =
      own_sums_.try_emplace(workers, std::bind_front(&TrainStep::differentiate, this), own).first->second;
  if (rows.begin < rows.end) return sum_rows(sum, leaves, step, rows);
  return tree_map(zeros_like, sum_rows(sum, leaves, step, {0, 1}));
}

void TrainStep::apply(const Sums& sums) {
  // What never changes stays out of the update, which would copy it.
  Variables changing = std::move(variables_);
  Arrays fixed(changing.model.size());
  for (std::size_t i = 0; i < fixed.size(); ++i) {
    if (!trained_[i] && !assigned_[i]) std::swap(fixed[i], changing.model[i]);
  }
  const auto put_back = [&](Variables variables) {
    variables_ = std::move(variables);
    for (std::size_t i = 0; i < fixed.size(); ++i) {
      if (fixed[i].defined()) variables_.model[i] = fixed[i];
    }
  };
  try {
    put_back(update_(changing, sums));
  } catch (...) {
    put_back(std::move(changing));
    throw;
  }
}

Mask TrainStep::changing_variables() const {
  Mask changes(variables_.model.size() + variables_.optimizer.size(), true);
  for (std::size_t i = 0; i < variables_.model.size(); ++i) changes[i] = trained_[i] || assigned_[i];
  return changes;
}

std::vector<std::string> TrainStep::fixed_paths() const {
  Mask fixed;
  for (std::size_t i = 0; i < setting_.paths.size(); ++i) fixed.push_back(!trained_[i] && !assigned_[i]);
  return selected(setting_.paths, fixed);
}

NamedArrays TrainStep::name_leaves(const Arrays& leaves) const { return by_name(setting_.paths, leaves); }

Arrays TrainStep::select_leaves(const NamedArrays& weights) const {
  return select_named(setting_.paths, variables_.model, weights);
}

NamedArrays TrainStep::weights() const { return name_leaves(variables_.model); }

NamedArrays TrainStep::name_parameters(const Arrays& parameters) const {
  return by_name(selected(setting_.paths, trained_), parameters);
}

NamedArrays TrainStep::optimizer_state() const { return by_name(optimizer_paths_, variables_.optimizer); }

void TrainStep::restore(const NamedArrays& weights, const NamedArrays& optimizer_state) {
  variables_ = {select_leaves(weights),
                select_named(optimizer_paths_, variables_.optimizer, optimizer_state)};
  if (allocation_ == Allocation::deferred) return;
  settle_model();
  take_memory(variables_.optimizer);
}

std::vector<std::string> TrainStep::compile_reasons() const {
  std::vector<std::string> reasons = joined(sum_.compile_reasons(), at_once_.reasons());
  for (const auto& [workers, sum] : own_sums_)
    std::ranges::copy(sum.compile_reasons(), std::back_inserter(reasons));
  for (const std::string& reason : update_.compile_reasons()) reasons.push_back("update: " + reason);
  return reasons;
}

}  // namespace shoal::detail
