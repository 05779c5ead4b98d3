// The gradient and the update as one program, which a GPU plays as one graph while the host only waits. The
// host cannot then look at the loss before the update, so the program does.

#include <cmath>
#include <limits>

#include "base/fail.h"
#include "compile/compile.h"
#include "ops/rules.h"
#include "ops/trace.h"
#include "runtime/labels.h"
#include "shoal/math.h"
#include "shoal/processes.h"
#include "spmd/nested_pmaps.h"
#include "step/train_step.h"
#include "transform/invocation.h"

namespace shoal::detail {

bool TrainStep::runs_at_once() const {
  return has_lone_gpu() && sharding_.shards == 1 && process_count() == 1;
}

Program TrainStep::compile_at_once(const Types& shard) const {
  const Mask changes = changing_variables();
  const auto step = [&](const Arrays& inputs) {
    const Arrays before = part(inputs, 0, changes.size());
    const Variables variables = tree_unflatten(variables_, before);
    Sums sums = differentiate(variables.model, tree_unflatten(shard_like_, part(inputs, changes.size())));
    // As `figures_of` computes it.
    const Array loss =
        astype(sums.loss, DType::f64) / divisor_of(astype(sums.count, DType::f64), loss_like_.loss.guard);
    const Array fault = call(find_op("take_label_fault"), {}, {sums.loss});
    const Array has_good_labels = fault[0] == 0;
    const Array is_sound = isfinite(loss) & has_good_labels;
    const Arrays after = tree_leaves(updated(variables, sums));
    Arrays results;
    for (std::size_t i = 0; i < changes.size(); ++i) {
      if (changes[i]) results.push_back(where(is_sound, after[i], before[i]));
    }
    sums.gradients.clear();
    // So the host has to read the fault only where the loss is bad.
    sums.loss = where(has_good_labels, sums.loss, std::numeric_limits<float>::quiet_NaN());
    results.push_back(fault);
    return joined(results, tree_leaves(sums));
  };
  const TracingForDevice for_device;
  const GraphPtr graph = without_pmaps(*trace(joined(types_of(variables()), shard), step).graph);
  return compile(*graph, sharding_.devices.front().impl().backend(), joined(changes, Mask(shard.size())));
}

Evaluation TrainStep::train_at_once(std::int64_t step) {
  trainer_thread_ = std::this_thread::get_id();
  sum_totals(step);
  const FlatArguments arguments = flatten_arguments(read_shard(step, {0, batches_.length(step)}));
  const auto program = at_once_.get(arguments, [&] { return compile_at_once(types_of(arguments.leaves)); });
  if (sharding_.wait.cancellation.cancelled()) fail<Cancelled>("cancelled before step {}.", step + 1);

  DeviceImpl& device = sharding_.devices.front().impl();
  const Mask changes = changing_variables();
  Arrays held = variables();
  const Types types = types_of(held);
  std::vector<Stored> inputs = all_resident(joined(held, arguments.leaves));
  donate_all(held, changes);
  std::optional<Invocation> invocation;
  try {
    invocation.emplace(*program, std::move(inputs), device);
    const Team team = team_of(sharding_.devices);
    invocation->run({team, {sharding_.wait.timeout}, nullptr, device.name()});
  } catch (const DeadlineExceeded&) {
    // Nobody knows how far the card has come, so the variables stay unusable.
    throw;
  } catch (...) {
    // Only the last kernels write to the variables, and those cannot fail.
    // NOLINTNEXTLINE(bugprone-use-after-move): an Invocation that cannot be made leaves its inputs.
    const std::span<const Stored> kept = invocation ? invocation->inputs() : inputs;
    for (std::size_t i = 0; i < held.size(); ++i) held[i] = make_array(types[i], kept[i]);
    set_variables(held);
    throw;
  }
  const Arrays results = invocation->results();
  const std::size_t count = std::ranges::count(changes, true);
  set_variables(replaced(held, changes, part(results, 0, count)));
  Evaluation figures = figures_of(unflatten_sums(part(results, count + 1)));
  if (!std::isfinite(figures.loss)) {
    const auto fault = results[count].to_vector<std::int64_t>();
    if (fault[0] != 0) refuse_label(fault[1], fault[2], fault[0]);
  }
  return figures;
}

}  // namespace shoal::detail
