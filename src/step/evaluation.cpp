#include "shoal/evaluation.h"

#include <algorithm>
#include <limits>
#include <mutex>
#include <numeric>
#include <set>

#include "base/fail.h"
#include "base/log.h"
#include "ops/rules.h"
#include "runtime/backend.h"
#include "shoal/jit.h"
#include "shoal/maps.h"
#include "shoal/math.h"
#include "shoal/shard_sum.h"
#include "spmd/nested_pmaps.h"
#include "step/objective.h"
#include "step/shard_loss.h"

namespace shoal::detail {
namespace {

int count_passes(std::int64_t examples, const EvaluationOptions& options) {
  if (options.batch < 1) fail("the batch of an evaluation is {}. Use 1 or more.", options.batch);
  return static_cast<int>(
      std::min<std::int64_t>((examples - 1) / options.batch + 1, std::numeric_limits<int>::max()));
}

/// Once for each cause, since a Trainer validates many times.
void warn_of_passes(const std::string& figure, const std::string& obstacle) {
  static std::mutex mutex;
  static std::set<std::string> said;
  const std::lock_guard lock(mutex);
  if (!said.insert(figure + obstacle).second) return;
  log_or_default({})(
      fmt::format("warning: the evaluation is the mean over its batches, and not the {} of all examples at "
                  "once, because {}.",
                  figure, obstacle));
}

}  // namespace

void check_source(std::int64_t size, bool readable) {
  if (size < 1) fail("the source has {} examples. Pass one with at least 1.", size);
  if (!readable) fail("the source has no `read` function. Set one, or use data::from_arrays.");
}

Arrays read_examples(const data::Source<Arrays>& source, data::Indices indices, data::Seeds seeds) {
  Arrays leaves = seeds.empty() ? source.read(indices) : source.draw(indices, seeds);
  for (const Array& leaf : leaves) {
    if (leaf.ndim() == 0 || leaf.shape(0) != std::ssize(indices)) {
      fail("the source was asked for {} examples and gave an array of shape {}. Return one row per index.",
           indices.size(), to_string(leaf.shape()));
    }
  }
  return leaves;
}

nn::Loss with_count(nn::Loss loss) {
  if (!loss.count.defined())
    fail("the loss has no count. Return nn::Loss{{sum, count}}, as nn::cross_entropy does.");
  return loss;
}

Arrays read_rows(const data::Source<Arrays>& source, RowRange rows) {
  std::vector<std::int64_t> indices(static_cast<std::size_t>(rows.end - rows.begin));
  std::iota(indices.begin(), indices.end(), rows.begin);
  return read_examples(source, indices);
}

Evaluation evaluate_by(const Objective& objective, FunctionRef<Arrays(const ScorePass&)> sum_passes) {
  // Passes of two lengths may be traced at once.
  std::mutex mutex;
  ShardLoss like;
  Arrays totals;
  bool lacks_totals = false;
  const ScorePass score = [&](const Arrays& model, const Arrays& batch) {
    const auto size = static_cast<double>(objective.source.size);
    const ShardLoss loss =
        compute_loss(objective, model, {.examples = batch, .batch_rows = size, .totals = totals}, {});
    const bool is_part = row_count(batch) < objective.source.size;
    const std::lock_guard lock(mutex);
    like = loss;
    lacks_totals = is_part && !loss.totals.empty();
    if (lacks_totals) return loss.totals;
    if (is_part && !loss.obstacle.empty()) warn_of_passes("loss", loss.obstacle);
    Arrays sums{loss.loss.sum, loss.loss.count};
    for (const auto& [name, metric] : loss.metrics) {
      if (is_part && !metric.obstacle.empty())
        warn_of_passes(fmt::format("metric \"{}\"", name), metric.obstacle);
      sums = joined(std::move(sums), {metric.sum, metric.count});
    }
    // An f32 count stops growing at 16 million tokens.
    return tree_map([](const Array& sum) { return astype(sum, DType::f64); }, sums);
  };
  Arrays sums = sum_passes(score);
  if (lacks_totals) {
    totals = shoal::device_get(sums);
    sums = sum_passes(score);
  }

  auto next = sums.begin();
  const auto value_of = [&](const Figure& figure) {
    const auto sum = next++->item<double>();
    return sum / divisor_of(next++->item<double>(), figure.guard);
  };
  Evaluation result{.loss = value_of(like.loss), .count = sums[1].item<double>()};
  for (const auto& [name, metric] : like.metrics) result.metrics[name] = value_of(metric);
  return result;
}

std::vector<std::string> metrics_of(const Objective& objective, const Types& model) {
  const Arrays batch = read_rows(objective.source, {0, std::min<std::int64_t>(objective.source.size, 2)});
  const LossSetting evaluates;
  const TracingForDevice for_device;
  return tree_paths(
      LossTracer(objective, model, types_of(batch), evaluates).trace_for(row_count(batch)).like.metrics);
}

Evaluation evaluate(const Arrays& model, const Objective& objective, const EvaluationOptions& options) {
  const data::Source<Arrays>& source = objective.source;
  return evaluate_by(objective, [&](const ScorePass& score) {
    return shard_sum(score, {count_passes(source.size, options), options.devices, options.wait,
                             !options.all_processes})
        .over_rows(model, source.size, [&](RowRange rows) { return read_rows(source, rows); });
  });
}

FlatResult predict(const Arrays& model, const TreeFunction& function, const data::Source<Arrays>& source,
                   const EvaluationOptions& options) {
  const int passes = count_passes(source.size, options);
  const Jit compiled({.devices = options.devices, .wait = options.wait});
  const Device device = distinct_devices("predict", options.devices).front();
  const Arrays placed = device.impl().is_host() ? model : shoal::device_put(model, device);
  FlatResult result;
  std::vector<Arrays> parts;
  for (int pass = 0; pass < passes; ++pass) {
    const std::int64_t begin = pass * options.batch;
    const std::int64_t rows = std::min(options.batch, source.size - begin);
    result = compiled(flatten_arguments(placed, read_rows(source, {begin, begin + rows})), function);
    parts.resize(result.leaves.size());
    for (std::size_t i = 0; i < parts.size(); ++i) {
      const Array& part = parts[i].emplace_back(result.leaves[i]);
      if (part.ndim() == 0 || part.shape(0) != rows) {
        fail("predict: the function gave an array of shape {} for {} examples. Return one row per example.",
             to_string(part.shape()), rows);
      }
    }
  }
  std::ranges::transform(parts, result.leaves.begin(), [](const Arrays& leaf) { return concatenate(leaf); });
  return result;
}

}  // namespace shoal::detail
