#include "plan/forecast.h"

#include <algorithm>
#include <cmath>

#include "base/numeric.h"
#include "compile/compile.h"
#include "compile/cost.h"
#include "ops/named_axes.h"
#include "ops/rules.h"
#include "runtime/process_group.h"
#include "spmd/messages.h"
#include "spmd/shard_program.h"

namespace shoal::detail {
namespace {

using namespace spmd;

/// What an exchange costs besides its bytes: between threads, and for each round between processes.
constexpr double kThreadSeconds = 2e-6, kRoundSeconds = 60e-6;
/// The part of a shard's time in which its gradients come out, and can travel.
constexpr double kBackwardShare = 2.0 / 3;
/// Devices without a shard lend their threads. No greater gain from that has been measured.
constexpr std::int64_t kMostGainFromLenders = 2;

std::int64_t bytes_of(const Types& types) {
  std::size_t bytes = 0;
  for (const Type& type : types) bytes += type.bytes();
  return static_cast<std::int64_t>(bytes);
}

/// What a run needs besides its inputs.
std::int64_t added_by(const Program& program) {
  std::size_t bytes = program.arena_bytes;
  for (std::size_t output = 0; output < program.outputs.size(); ++output)
    bytes += program.donors[output] ? 0 : program.outputs[output].bytes();
  return static_cast<std::int64_t>(bytes);
}

double seconds_of(const Cost& cost, const Rates& rates) {
  return cost.flops / rates.flops + cost.bytes / rates.memory_bytes;
}

/// What one run of a program takes on one rank.
struct Usage {
  double seconds = 0;
  /// Sent to other ranks, and of that the messages to other stages.
  std::int64_t bytes = 0, message_bytes = 0;
  /// The buffers of its largest exchange between processes.
  std::int64_t staging_bytes = 0;
};

/// A meeting, the halving of a sum and its spreading each take a round for every level of the tree of
/// processes.
double levels_among(std::int64_t processes) { return std::ceil(std::log2(processes)); }

class CostModel {
 public:
  /// The ranks of one process form `block`, and `processes` of those the mesh.
  CostModel(const Scenario& scenario, Shape block, Shape processes)
      : scenario_(scenario), block_(std::move(block)), processes_(std::move(processes)) {}

  [[nodiscard]] Usage operator()(const Program& program) const {
    Usage usage;
    for (const Step& step : program.steps) {
      if (step.communicates) {
        add_collective(step.spec, usage);
      } else if (step.spec.op == kSendOp) {
        add_message(step.spec, usage);
      } else {
        usage.seconds += seconds_of(cost_of(step, scenario_.backend), scenario_.rates);
      }
    }
    return usage;
  }

 private:
  static double operand_bytes(const KernelSpec& spec) {
    double bytes = 0;
    for (const Layout& input : spec.inputs) bytes += static_cast<double>(input.size() * size_of(input.dtype));
    return bytes;
  }

  /// How many groups of ranks in one process exchange along `axis`. They share the process's link.
  [[nodiscard]] double groups_along(std::int64_t axis) const {
    return static_cast<double>(element_count(block_)) / static_cast<double>(block_[axis]);
  }

  void add_collective(const KernelSpec& spec, Usage& usage) const {
    const std::int64_t axis = spec.attributes.integer(kMeshAxis);
    const auto members = static_cast<double>(spec.attributes.integer(kAxisSize));
    const auto hosts = static_cast<double>(processes_[axis]);
    const double whole = operand_bytes(spec) * (spec.op == "all_gather" ? members : 1);
    const bool sums_all = spec.op != "all_gather" && spec.op != "psum_scatter" && spec.op != "ppermute";
    const auto sent_among = [&](double count) {
      return spec.op == "ppermute" ? whole : (sums_all ? 2 : 1) * whole * (count - 1) / count;
    };
    usage.bytes += std::llround(sent_among(members));
    usage.seconds += kThreadSeconds + 3 * whole / scenario_.rates.memory_bytes;
    if (hosts == 1) return;
    // A scatter's terms are not summed within a process first.
    const double terms = spec.op == "psum_scatter" ? static_cast<double>(block_[axis]) : 1;
    usage.seconds += (sums_all ? 3 : 2) * levels_among(hosts) * kRoundSeconds +
                     terms * groups_along(axis) * sent_among(hosts) / scenario_.rates.network_bytes;
    if (spec.op != "all_gather" && spec.op != "ppermute") {
      const double buffers =
          sums_all ? 2 + (whole < 0x1p16 ? 2 * levels_among(hosts) : 1 - 2.0 / hosts) : terms;
      usage.staging_bytes =
          std::max<std::int64_t>(usage.staging_bytes, std::llround(buffers * groups_along(axis) * whole));
    }
  }

  void add_message(const KernelSpec& spec, Usage& usage) const {
    const double bytes = operand_bytes(spec);
    usage.bytes += std::llround(bytes);
    usage.message_bytes += std::llround(bytes);
    usage.seconds += kThreadSeconds + 2 * bytes / scenario_.rates.memory_bytes;
    if (processes_[kPipe] > 1)
      usage.seconds += kRoundSeconds + groups_along(kPipe) * bytes / scenario_.rates.network_bytes;
  }

  const Scenario& scenario_;
  Shape block_, processes_;
};

/// `host_bytes` of gradients leave a host, after it has computed for `seconds`.
void set_saturation(const Scenario& scenario, double seconds, double host_bytes, LayoutPlan& layout) {
  // With n hosts, computing takes 1 / n of the whole. An all-reduce moves twice the bytes, and a server n
  // times.
  const double whole = seconds * scenario.machines.processes * scenario.rates.network_bytes / host_bytes;
  const auto devices = [&](double hosts) {
    return std::llround(std::ceil(hosts)) * scenario.machines.devices_each;
  };
  layout.all_reduce_saturation = devices(1 + whole / 2);
  if (!layout.mesh.splits_state()) layout.server_saturation = devices(std::sqrt(whole));
}

/// What one stage does in a step.
struct StageForecast {
  LayoutPlan memory;
  std::int64_t bytes = 0;
  /// Of the first micro-batch, of each later one, and of all that comes before and after those.
  double first_seconds = 0, later_seconds = 0, other_seconds = 0;
};

StageForecast forecast_stage(Programs& programs, const CostModel& usage_of, int stage, const Types& shard,
                             int micro_batches, bool sends_far) {
  const Sharding& sharding = programs.sharding();
  const Coordinates rank{0, stage, 0};
  const int lead = lead_of(sharding.mesh(), stage, micro_batches);
  StageForecast forecast;
  std::int64_t staging = 0;
  std::int64_t messages = 0;
  const auto run = [&](const Program& program, int times) {
    const Usage usage = usage_of(program);
    forecast.bytes += times * usage.bytes;
    staging = std::max(staging, usage.staging_bytes);
    // One to another process stays until the end of the step.
    messages += usage.message_bytes * (sends_far || sharding.mesh().schedule == PipelineSchedule::gpipe
                                           ? times
                                           : std::min(times, sharding.mesh().pipe));
    return usage.seconds;
  };

  const Program& prepare = programs.prepare(rank).program();
  const Program& reduce = programs.reduce(rank).program();
  const Program& update = programs.update(rank).program();
  forecast.other_seconds = run(prepare, 1) + run(reduce, 1) + run(update, 1);
  const std::int64_t working = bytes_of(prepare.outputs);
  const std::int64_t gradients = bytes_of(reduce.inputs);

  const Phase last = lead > 0 ? Phase::backward : Phase::both;
  const Program& first = programs.pass(rank, shard, last, true);
  const Program& later = programs.pass(rank, shard, last, micro_batches == 1);
  forecast.first_seconds = run(first, 1);
  forecast.later_seconds = run(later, micro_batches - 1);
  std::int64_t passes = std::max(added_by(first), micro_batches > 1 ? gradients + added_by(later) : 0);
  if (lead > 0) {
    const Program& forward = programs.pass(rank, shard, Phase::forward, false);
    const double seconds = run(forward, micro_batches);
    forecast.first_seconds += seconds;
    forecast.later_seconds += seconds;
    passes = std::max(passes, (lead + 1 < micro_batches ? gradients : 0) +
                                  static_cast<std::int64_t>(forward.arena_bytes)) +
             (lead + 1) * bytes_of(forward.outputs);
  }

  LayoutPlan& memory = forecast.memory;
  const std::size_t leaves = sharding.whole_step().leaves();
  const std::size_t variables = sharding.whole_step().variables.size();
  memory.parameter_bytes = bytes_of(part(update.inputs, 0, leaves)) + working;
  memory.optimizer_bytes = bytes_of(part(update.inputs, leaves, variables - leaves));
  memory.gradient_bytes = gradients;
  const std::int64_t peak = std::max({added_by(prepare), working + passes, gradients + added_by(reduce),
                                      bytes_of(part(update.inputs, variables)) + added_by(update)});
  memory.activation_bytes = std::max<std::int64_t>(peak - working - gradients, 0) + messages + staging;
  return forecast;
}

}  // namespace

void forecast_replicas(const TrainStep& train_step, const Scenario& scenario, LayoutPlan& layout) {
  const auto [hosts, devices] = scenario.machines;
  const std::int64_t shards = std::min<std::int64_t>(layout.shards, scenario.batch);
  const Types shard = train_step.shard_types(ceil_div(scenario.batch, shards));
  const ShardProgram passes(train_step.gradient_graph(shard), scenario.backend);
  const Program& pass = passes.adding_to(0);
  const GraphPtr update_graph = train_step.update_graph();
  const Program update = compile(*update_graph, scenario.backend, Mask(update_graph->outputs().size(), true));

  // See shard_sum: the first device holds the variables, and a partial sum for each level of its subtree.
  const std::int64_t own = ceil_div(shards, hosts);
  const std::int64_t lanes = std::min<std::int64_t>(own, devices);
  const std::int64_t in_lane = ceil_div(own, lanes);
  const std::int64_t gradients = bytes_of(pass.outputs);
  std::int64_t partial_sums = 1;
  std::int64_t fullest = 0;
  for (std::int64_t done = 0, held = 0; done < in_lane; ++done) {
    const auto earlier = static_cast<std::int64_t>(subtrees_completed(done, 0, shards));
    const Program& program = passes.adding_to(earlier);
    fullest = std::max(fullest,
                       held * gradients + added_by(program) - static_cast<std::int64_t>(program.arena_bytes));
    held += 1 - earlier;
    partial_sums = std::max(partial_sums, held);
  }
  const auto pieces = std::ssize(subtrees_within({0, own}, shards));
  layout.parameter_bytes = bytes_of(types_of(train_step.leaves()));
  layout.optimizer_bytes = bytes_of(update.outputs) - layout.parameter_bytes;
  layout.gradient_bytes = gradients * partial_sums;
  if (hosts > 1)
    layout.gradient_bytes +=
        gradients * (pieces + (pieces > 1 ? 1 : 0)) + gradients * pieces * (2 * hosts - 3) / hosts;
  layout.activation_bytes =
      std::max(fullest - gradients * partial_sums + static_cast<std::int64_t>(passes.arena_bytes()) +
                   lanes * bytes_of(shard),
               gradients + added_by(update) - layout.gradient_bytes);

  const CostModel usage_of(scenario, {}, {});
  const auto bytes = static_cast<double>(gradients);
  const std::int64_t gain = std::min(devices / lanes, kMostGainFromLenders);
  const double shard_seconds = usage_of(pass).seconds / static_cast<double>(gain);
  const double sums = 2 * bytes * static_cast<double>(in_lane - 1) +
                      (lanes > 1 || hosts > 1 ? bytes * static_cast<double>(lanes + 1) / devices : 0);
  const double computing = static_cast<double>(in_lane) * shard_seconds + sums / scenario.rates.memory_bytes +
                           usage_of(update).seconds / devices;
  const double sending =
      bytes * static_cast<double>((pieces + 1) * (hosts - 1)) / hosts / scenario.rates.network_bytes;
  layout.step_seconds =
      computing + (hosts > 1 ? 3 * levels_among(hosts) * kRoundSeconds +
                                   std::max(sending - kBackwardShare * shard_seconds, sending / 4)
                             : 0);
  layout.bytes_per_step = 2 * gradients * (scenario.machines.devices() - 1) / scenario.machines.devices();
  set_saturation(scenario, computing, bytes, layout);
}

void forecast_mesh(const TrainStep& train_step, Programs& programs, const Scenario& scenario,
                   LayoutPlan& layout) {
  const Sharding& sharding = programs.sharding();
  const std::int64_t shards = std::min<std::int64_t>(layout.shards, scenario.batch);
  const auto micro_batches = static_cast<int>(ceil_div(shards, layout.mesh.data));
  const Types shard = joined(train_step.shard_types(ceil_div(scenario.batch, shards)), {{DType::boolean}});
  const Shape block = sharding.grid().block(scenario.machines.devices_each).value();
  const Shape processes = sharding.grid().blocks(block);
  const CostModel usage_of(scenario, block, processes);

  double through = 0;
  double slowest_first = 0;
  double slowest_later = 0;
  double other = 0;
  LayoutPlan fullest;
  for (int stage = 0; stage < layout.mesh.pipe; ++stage) {
    const StageForecast forecast =
        forecast_stage(programs, usage_of, stage, shard, micro_batches, processes[kPipe] > 1);
    through += forecast.first_seconds;
    slowest_first = std::max(slowest_first, forecast.first_seconds);
    slowest_later = std::max(slowest_later, forecast.later_seconds);
    other = std::max(other, forecast.other_seconds);
    layout.bytes_per_step = std::max(layout.bytes_per_step, forecast.bytes);
    if (forecast.memory.total_bytes() > fullest.total_bytes()) fullest = forecast.memory;
  }
  layout.parameter_bytes = fullest.parameter_bytes;
  layout.gradient_bytes = fullest.gradient_bytes;
  layout.optimizer_bytes = fullest.optimizer_bytes;
  // The first device holds the examples of all in its process.
  layout.activation_bytes = fullest.activation_bytes + block[kData] * micro_batches * bytes_of(shard);

  // In a wavefront, the stages overlap within one micro-batch too.
  const double waves = sharding.layers().empty() ? 1 : sharding.layers().back().visits;
  layout.step_seconds =
      slowest_first + (through - slowest_first) / waves + (micro_batches - 1) * slowest_later + other;
  const std::int64_t chunks = layout.mesh.zero == Zero::parameters ? layout.mesh.data : 1;
  set_saturation(scenario, layout.step_seconds - other,
                 static_cast<double>(fullest.gradient_bytes * chunks * block[kPipe] * block[kTensor]),
                 layout);
}

}  // namespace shoal::detail
