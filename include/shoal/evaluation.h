#pragma once

// Running a model over every example of a source.

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "shoal/cancellation.h"
#include "shoal/data.h"
#include "shoal/detail/flat.h"
#include "shoal/device.h"
#include "shoal/nn.h"

namespace shoal {

struct EvaluationOptions {
  /// The most examples in one forward pass. Rounding depends on this, and not on the devices.
  std::int64_t batch = 128;
  /// All devices when empty.
  std::vector<Device> devices{};
  WaitLimit wait{};
  /// Shares `evaluate` among the processes of the job, which then all have to call it.
  bool all_processes = false;
};

struct Evaluation {
  /// The figures of the whole source. Those of an nn::Loss are its sums, divided by `count`.
  double loss = 0;
  std::map<std::string, double> metrics{};
  /// What the loss counted, such as unmasked tokens.
  double count = 0;
};

namespace detail {

class BatchStream;

/// A loss and its data, on flat arrays. The loss replaces those leaves of `model` that it reassigns. A result
/// without a count is a plain scalar, which is to be minimised on the whole batch, and its metrics are plain
/// scalars too.
struct Objective {
  std::function<nn::Loss(Arrays& model, const Arrays& batch, nn::Pass& pass)> loss;
  data::Source<Arrays> source;
  /// Set if the steps take their batches from a dataset. `source` then holds the first.
  std::shared_ptr<BatchStream> stream{};
};

template <class Model, class Batch, class Loss>
nn::Loss call_loss(const Loss& loss, Model& model, const Batch& batch, nn::Pass& pass) {
  if constexpr (std::is_invocable_v<const Loss&, Model&, const Batch&, nn::Pass&>) {
    return loss(model, batch, pass);
  } else {
    static_assert(std::is_invocable_r_v<nn::Loss, const Loss&, Model&, const Batch&>,
                  "a loss is nn::Loss(Model&, const Batch&, nn::Pass&); the Pass may be left out");
    return loss(model, batch);
  }
}

void check_source(std::int64_t size, bool readable);
/// Throws if `loss` has none.
nn::Loss with_count(nn::Loss loss);

/// Example 0, which shows how the source's batches are built.
template <class Batch>
Batch first_example(const data::Source<Batch>& source) {
  check_source(source.size, source.read != nullptr);
  return source.read(std::vector<std::int64_t>{0});
}

template <class Batch>
data::Source<Arrays> flatten_source(const data::Source<Batch>& source) {
  data::Source<Arrays> flat{
      source.size, [read = source.read](data::Indices indices) { return tree_leaves(read(indices)); },
      source.fingerprint, source.block};
  if (source.draw)
    flat.draw = [draw = source.draw](data::Indices indices, data::Seeds seeds) {
      return tree_leaves(draw(indices, seeds));
    };
  return flat;
}

/// `unflatten` makes a batch from its leaves.
template <class Model, class Loss, class Unflatten>
auto flatten_loss(const Model& model, Loss loss, Unflatten unflatten) {
  return [model_like = skeleton_of(model), unflatten = std::move(unflatten), loss = std::move(loss)](
             Arrays& leaves, const Arrays& batch, nn::Pass& pass) {
    Model copy = tree_unflatten(model_like, leaves);
    nn::Loss result = with_count(call_loss(loss, copy, unflatten(batch), pass));
    Arrays after = tree_leaves(copy);
    check_leaf_count(leaves.size(), after.size());
    leaves = std::move(after);
    return result;
  };
}

template <class Model, class Loss, class Batch>
Objective make_objective(const Model& model, Loss loss, const data::Source<Batch>& source) {
  const auto unflatten = [like = first_example(source)](const Arrays& leaves) {
    return tree_unflatten(like, leaves);
  };
  return {flatten_loss(model, std::move(loss), unflatten), flatten_source(source)};
}

/// The same examples, each read on a thread of its own. A second after `token` is cancelled, a read that
/// still blocks is left behind and throws Cancelled. So `source.read` must own all that it uses.
data::Source<Arrays> abandonable(data::Source<Arrays> source, const CancellationToken& token);

Evaluation evaluate(const Arrays& model, const Objective& objective, const EvaluationOptions& options);

/// `function` takes the model's leaves, then the batch's.
FlatResult predict(const Arrays& model, const TreeFunction& function, const data::Source<Arrays>& source,
                   const EvaluationOptions& options);

}  // namespace detail

/// Scores each example exactly once, in an evaluation pass. `loss` is as for a Trainer.
template <class Model, class Loss, class Batch>
Evaluation evaluate(const Model& model, Loss loss, const data::Source<Batch>& source,
                    const EvaluationOptions& options = {}) {
  return detail::evaluate(tree_leaves(model), detail::make_objective(model, std::move(loss), source),
                          options);
}

/// `function(model, batch)` for every example, in order. It returns a tree with one row per example.
template <class Model, class Function, class Batch>
auto predict(const Model& model, const Function& function, const data::Source<Batch>& source,
             const EvaluationOptions& options = {}) {
  const Batch like = detail::first_example(source);
  return detail::unflatten_result<detail::ResultOf<Function, Model, Batch>>(
      detail::predict(tree_leaves(model), detail::flatten_function(function, model, like),
                      detail::flatten_source(source), options));
}

}  // namespace shoal
