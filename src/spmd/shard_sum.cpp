// The devices that get shards form a mesh of one axis. Each takes a run of consecutive shards and adds up the
// whole subtrees of the reduction tree that lie within it. One last pass, shared by all threads, adds what is
// left in the order of that tree. In a job, each process takes a run first, and that last pass is a reduction
// over the processes. A thread of its own starts on it while the devices are still in their last shards.

#include "shoal/shard_sum.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <mutex>
#include <optional>

#include "base/numeric.h"
#include "base/profile.h"
#include "compile/compile.h"
#include "ops/collective_ops.h"
#include "ops/named_axes.h"
#include "ops/rules.h"
#include "spmd/balancer.h"
#include "spmd/launcher.h"
#include "spmd/nested_pmaps.h"
#include "spmd/ready_outputs.h"
#include "spmd/shard_program.h"
#include "transform/invocation.h"
#include "transform/signature_cache.h"
#include "transform/tree_trace.h"

namespace shoal::detail {
namespace {

using Clock = std::chrono::steady_clock;

/// The sum over the shards [begin, end).
struct Partial {
  std::int64_t begin, end;
  Arrays leaves;
};

/// Adds up `parts`, which are consecutive subtrees that make one subtree.
Arrays add_subtrees(std::span<const Partial> parts) {
  if (parts.size() == 1) return parts.front().leaves;
  const std::int64_t middle =
      parts.front().begin + pairwise_left_count(parts.back().end - parts.front().begin);
  const auto left_parts =
      static_cast<std::size_t>(std::ranges::find(parts, middle, &Partial::begin) - parts.begin());
  Arrays sums = add_subtrees(parts.first(left_parts));
  const Arrays right = add_subtrees(parts.subspan(left_parts));
  for (std::size_t i = 0; i < sums.size(); ++i) sums[i] = sums[i] + right[i];
  return sums;
}

void check_alike(const Types& one, const Types& other) {
  if (std::ranges::equal(one, other, &Type::matches)) return;
  fail(
      "shard_sum: one shard gives ({}) and another ({}). Sum over the rows, so that the result does not "
      "depend on their number.",
      to_string(one), to_string(other));
}

void check_alike(std::span<const Partial> parts) {
  for (const Partial& other : parts) {
    if (!std::ranges::equal(parts.front().leaves, other.leaves, &Type::matches, type_of, type_of))
      check_alike(types_of(parts.front().leaves), types_of(other.leaves));
  }
}

/// Whether the tree over the shards is one over the processes, whose sums psum would round alike.
bool is_a_psum(const std::vector<std::int64_t>& starts, const Types& types) {
  const auto uneven = [share = starts[1]](std::int64_t begin, std::int64_t end) {
    return end - begin != share;
  };
  return std::has_single_bit(static_cast<std::uint64_t>(starts[1])) &&
         std::ranges::adjacent_find(starts, uneven) == starts.end() &&
         std::ranges::none_of(types, is_half, &Type::dtype);
}

/// Copies to a device the arguments that it cannot reach. One that the last shard had too, as every shard has
/// the model, is not copied again.
class Uploads {
 public:
  std::vector<Stored> place(const Arrays& arguments, DeviceImpl& device) {
    std::vector<Stored> placed = all_resident(arguments);
    if (device.is_host()) return placed;
    last_.resize(placed.size());
    for (std::size_t i = 0; i < placed.size(); ++i) {
      if (!last_[i].source.defined() || !last_[i].source.is(arguments[i])) {
        last_[i] = {arguments[i], {}};
        last_[i].copy = within_reach(device, placed[i], arguments[i].nbytes());
      }
      placed[i] = last_[i].copy;
    }
    return placed;
  }

 private:
  struct Upload {
    Array source;
    Stored copy;
  };

  std::vector<Upload> last_;
};

}  // namespace

struct ShardSumEngine::State {
  struct Compiled {
    std::unique_ptr<ShardProgram> program;
    std::any skeleton;
  };

  /// Adds `parts` in one pass over memory, in place.
  Partial merge(std::span<const Partial> parts, DeviceImpl& device, const RunContext& context) {
    if (parts.size() == 1) return parts.front();
    check_alike(parts);
    FlatArguments all{{}, {}, {}, &typeid(Partial)};
    for (const Partial& partial : parts) {
      all.leaves.insert(all.leaves.end(), partial.leaves.begin(), partial.leaves.end());
      all.counts.push_back(partial.leaves.size());
      // Two parts are added alike wherever they lie in the tree.
      if (parts.size() > 2) all.structure += fmt::format("{};", partial.end);
    }
    const Mask donated(all.leaves.size(), true);
    const auto program = merge_programs.get(all, [&] {
      const auto add = [&](const Arrays& leaves) {
        const std::size_t count = parts.front().leaves.size();
        std::vector<Partial> traced;
        for (const Partial& partial : parts)
          traced.push_back({partial.begin, partial.end, part(leaves, traced.size() * count, count)});
        return add_subtrees(traced);
      };
      return compile(*trace(types_of(all.leaves), add).graph, device.backend(), donated);
    });
    return {parts.front().begin, parts.back().end,
            run_program(*program, all.leaves, donated, device, context)};
  }

  /// For the first `ranks` of `devices`. The last one is kept, since a step is too short to make it anew.
  std::shared_ptr<const spmd::MeshLauncher> launcher_for(const std::vector<Device>& devices,
                                                         std::int64_t ranks) {
    const std::lock_guard lock(launcher_mutex);
    if (!launcher || launcher->ranks() != ranks || launcher_devices != devices) {
      launcher = std::make_shared<const spmd::MeshLauncher>(
          sharding::Mesh{{ranks}, {"shards"}, part(devices, 0, ranks)}, part(devices, ranks));
      launcher_devices = devices;
    }
    return launcher;
  }

  class Call;

  ShardSumOptions options;
  GroupBalancer balancer;
  std::mutex launcher_mutex;
  std::shared_ptr<const spmd::MeshLauncher> launcher;
  std::vector<Device> launcher_devices;
  SignatureCache<Compiled> shard_programs;
  SignatureCache<Program> merge_programs;
};

/// One call outside any trace.
class ShardSumEngine::State::Call {
 public:
  Call(State& state, std::int64_t rows, std::int64_t shards, FunctionRef<ShardCall(RowRange)> prepare)
      : state_(state),
        options_(state.options),
        devices_(alike_devices("shard_sum", options_.devices)),
        rows_(rows),
        shards_(shards),
        prepare_(prepare) {}

  FlatResult in_this_process() {
    take({0, shards_});
    launcher_->launch_independent(options_.wait,
                                  [&](int rank, const RunContext& context) { run_shards(rank, context); });
    const RunContext context{launcher_->team(), options_.wait, nullptr, kCommunicationTrack};
    return {state_.merge(all_subtrees(), devices_.front().impl(), context).leaves, std::move(skeleton_)};
  }

  FlatResult over(const std::shared_ptr<ProcessGroup>& group) {
    // A batch with fewer rows than shards is rare, and says little about speed.
    const bool balanced = options_.balance && shards_ == options_.shards;
    const auto [starts, note] = balanced ? state_.balancer.assign(group, shards_)
                                         : std::pair{Balancer(group->size(), shards_).starts(), Note()};
    take({starts[group->index()], starts[group->index() + 1]});
    group_ = group.get();
    ready_.emplace(subtrees_.size(), options_.wait);

    const Clock::time_point start = Clock::now();
    std::vector<Clock::time_point> ends(subtrees_.size() + 1, start);
    Arrays sums;
    std::vector<Note> notes;
    const auto compute = [&](int rank, const RunContext& context) {
      run_shards(rank, context);
      ends[rank] = Clock::now();
    };
    const auto communicate = [&, &starts = starts, &note = note] { exchange(starts, note, sums, notes); };
    const auto release = [&] {
      abandon_for_current_exception(*group);
      ready_->abort();
    };
    const spmd::MeshLauncher::Overlap overlap{communicate, release};
    launcher_->launch_independent(options_.wait, compute, &overlap);

    const Clock::time_point computed = std::ranges::max(ends);
    count_wait(computed);
    if (balanced) {
      const auto shards = static_cast<double>(std::max<std::int64_t>(own_.end - own_.begin, 1));
      state_.balancer.learn(notes, {compiled_ ? 0 : Seconds(computed - start).count() / shards,
                                    Seconds(Clock::now() - computed).count()});
    }
    return {std::move(sums), std::move(skeleton_)};
  }

 private:
  /// Makes `run` this process's shards.
  void take(RowRange run) {
    own_ = run;
    subtrees_.resize(std::min(run.end - run.begin, std::ssize(devices_)));
    launcher_ = state_.launcher_for(devices_, std::ssize(subtrees_));
  }

  std::pair<std::shared_ptr<const Compiled>, Arrays> load(std::int64_t shard, const Backend& backend) {
    ShardCall call = prepare_(even_part(shard, shards_, rows_));
    auto compiled = state_.shard_programs.get(call.arguments, [&] {
      compiled_ = true;
      const TracingForDevice for_device;
      std::any skeleton;
      const Closure closure =
          trace(types_of(call.arguments.leaves), keeping_skeleton(call.function, skeleton));
      return Compiled{std::make_unique<ShardProgram>(without_pmaps(*closure.graph), backend),
                      std::move(skeleton)};
    });
    return {std::move(compiled), std::move(call.arguments.leaves)};
  }

  void run_shards(int rank, const RunContext& context) {
    DeviceImpl& device = *context.device;
    std::vector<Partial>& own = subtrees_[rank];
    const RowRange run = even_part(rank, std::ssize(subtrees_), own_.end - own_.begin);
    const ProfileBranch branch(own_.end - own_.begin);
    Uploads uploads;
    for (std::int64_t shard = own_.begin + run.begin; shard < own_.begin + run.end; ++shard) {
      // In a job, the result of the last shard travels while it is still being computed.
      const bool is_sent = ready_ && shard + 1 == own_.begin + run.end;
      const auto [compiled, arguments] = load(shard, device.backend());
      if (shard == own_.begin) skeleton_ = compiled->skeleton;
      const std::size_t earlier = subtrees_completed(shard, own_.begin + run.begin, shards_);
      std::vector<Stored> inputs = uploads.place(arguments, device);
      Partial sum{earlier > 0 ? own[own.size() - earlier].begin : shard, shard + 1, {}};
      for (const Partial& left : std::span(own).last(earlier)) {
        check_alike(types_of(left.leaves), compiled->program->outputs());
        std::ranges::move(all_resident(left.leaves), std::back_inserter(inputs));
      }
      own.resize(own.size() - earlier);
      if (!compiled->program->has_compiled(earlier)) compiled_ = true;
      const Program& program = compiled->program->adding_to(earlier);
      const Invocation invocation(program, std::move(inputs), device, compiled->program->arena_bytes());
      sum.leaves = invocation.results();
      own.push_back(std::move(sum));
      if (is_sent) ready_->begin(rank, program.steps_until_outputs());
      const auto observe = [&](std::size_t done) {
        group_->check();
        if (is_sent) ready_->advance(rank, done);
      };
      // A GPU has to pause to be observed.
      invocation.run(
          context, is_sent || (group_ != nullptr && device.is_host()) ? StepObserver(observe) : std::nullopt);
    }
  }

  [[nodiscard]] std::vector<Partial> all_subtrees() const {
    std::vector<Partial> parts;
    for (const std::vector<Partial>& own : subtrees_) parts.insert(parts.end(), own.begin(), own.end());
    return parts;
  }

  /// A process without shards still needs to know what the result looks like.
  Types result_types(const std::vector<Partial>& parts) {
    if (!parts.empty()) return types_of(parts.front().leaves);
    const auto compiled = load(0, devices_.front().impl().backend()).first;
    skeleton_ = compiled->skeleton;
    return compiled->program->outputs();
  }

  void exchange(const std::vector<std::int64_t>& starts, const Note& note, Arrays& sums,
                std::vector<Note>& notes) {
    ready_->await_beginning();
    const bool on_host = devices_.front().impl().is_host();

    const std::vector<Partial> parts = all_subtrees();
    check_alike(parts);
    const Types types = result_types(parts);
    const bool on_devices = !on_host && is_a_psum(starts, types);
    // What goes from a GPU through the hosts is copied at once.
    if (!on_host && !on_devices) ready_->is_written(0, true);
    notes = group_->meet(
        fmt::format("shard_sum({}) of {} rows{}, with shards dealt at {}, in buckets of {} bytes",
                    to_string(types), rows_, on_devices ? " on GPUs" : "", to_string(starts),
                    options_.bucket_bytes),
        note, options_.wait);
    const Clock::time_point start = Clock::now();
    sums = on_devices ? sum_on_devices(parts, types) : sum_on_hosts(parts, types, starts);
    if (is_profiling())
      record_work({.name = "sum over processes", .uncounted = true}, kCommunicationTrack, start);
  }

  Arrays sum_on_hosts(const std::vector<Partial>& parts, const Types& types,
                      const std::vector<std::int64_t>& starts) {
    std::vector<Buffer> held;
    std::vector<std::vector<const std::byte*>> pointers(parts.size());
    std::vector<Subtree> own;
    for (const Partial& partial : parts) {
      std::vector<const std::byte*>& leaves = pointers[own.size()];
      for (const Array& leaf : partial.leaves) leaves.push_back(held.emplace_back(contents(leaf).data).get());
      own.push_back({{partial.begin, partial.end}, leaves});
    }
    const std::vector<Buffer> buffers = group_->reduce(
        {Collective::Kind::all_sum, types, starts, own, static_cast<std::size_t>(options_.bucket_bytes)},
        [&](std::size_t first, bool wait) { return ready_->is_written(first, wait); }, options_.wait);
    Arrays sums;
    for (const Buffer& buffer : buffers)
      sums.push_back(make_array(types[sums.size()], Stored{buffer, &host_device()}));
    return sums;
  }

  /// Each bucket leaves on this thread's stream while the backward pass goes on.
  Arrays sum_on_devices(const std::vector<Partial>& parts, const Types& types) {
    const std::unique_ptr<CommunicatorGroup> processes = group_->connect({1}, {group_->size()});
    const Team alone;
    const RunContext context{alone, options_.wait, &processes->member(0), kCommunicationTrack};
    Arrays sums;
    for (const std::size_t first : output_buckets(types)) {
      ready_->is_written(first, true);
      std::vector<Partial> bucket;
      for (const Partial& partial : parts)
        bucket.push_back(
            {partial.begin, partial.end, part(partial.leaves, first, types.size() - sums.size() - first)});
      sums = joined(sum_bucket_on_devices(bucket, context), sums);
    }
    return sums;
  }

  Arrays sum_bucket_on_devices(const std::vector<Partial>& parts, const RunContext& context) {
    DeviceImpl& device = devices_.front().impl();
    const FlatArguments own{state_.merge(parts, device, context).leaves,
                            fmt::format("over {} processes", group_->size()),
                            {parts.front().leaves.size()},
                            &typeid(Partial)};
    const auto program = state_.merge_programs.get(own, [&] {
      const Attributes axis = attributes_of({"processes", group_->size()}).with(kMeshAxis, std::int64_t{0});
      const auto psum = [&](const Arrays& leaves) {
        return all_reduce(Collective::Kind::all_sum, axis, leaves);
      };
      return compile(*trace(types_of(own.leaves), psum).graph, device.backend());
    });
    return run_program(*program, own.leaves, {}, device, context);
  }

  State& state_;
  const ShardSumOptions& options_;
  std::vector<Device> devices_;
  std::int64_t rows_, shards_;
  FunctionRef<ShardCall(RowRange)> prepare_;
  /// The shards of this process.
  RowRange own_;
  /// By rank.
  std::vector<std::vector<Partial>> subtrees_;
  std::any skeleton_;
  std::atomic<bool> compiled_ = false;
  ProcessGroup* group_ = nullptr;
  std::shared_ptr<const spmd::MeshLauncher> launcher_;
  /// Only in a job.
  std::optional<ReadyOutputs> ready_;
};

ShardSumEngine::ShardSumEngine(ShardSumOptions options) : state_(std::make_shared<State>()) {
  if (options.shards < 1) fail("shard_sum: shards is {}. Use 1 or more.", options.shards);
  if (options.bucket_bytes < 1) fail("shard_sum: bucket_bytes is {}. Use 1 or more.", options.bucket_bytes);
  state_->options = std::move(options);
}

FlatResult ShardSumEngine::operator()(std::int64_t rows,
                                      const std::function<ShardCall(RowRange)>& prepare) const {
  if (rows < 0) fail("shard_sum: the batch has {} rows. Use 0 or more.", rows);
  const ShardSumOptions& options = state_->options;
  const std::int64_t shards = std::clamp<std::int64_t>(rows, 1, options.shards);
  if (!is_tracing()) {
    const std::shared_ptr<ProcessGroup> group = options.this_process_only ? nullptr : group_of_several();
    State::Call call(*state_, rows, shards, prepare);
    return group ? call.over(group) : call.in_this_process();
  }
  FlatResult result;
  std::vector<Partial> parts;
  for (std::int64_t shard = 0; shard < shards; ++shard) {
    const ShardCall call = prepare(even_part(shard, shards, rows));
    parts.push_back(
        {shard, shard + 1, keeping_skeleton(call.function, result.skeleton)(call.arguments.leaves)});
  }
  check_alike(parts);
  result.leaves = add_subtrees(parts);
  return result;
}

std::vector<std::string> ShardSumEngine::compile_reasons() const { return state_->shard_programs.reasons(); }

std::int64_t row_count(const Arrays& batch) {
  const auto fits = [&](const Array& leaf) {
    return leaf.ndim() > 0 && leaf.shape(0) == batch.front().shape(0);
  };
  if (batch.empty() || !std::ranges::all_of(batch, fits)) {
    fail(
        "shard_sum: the batch is ({}). Give at least one array, and every leaf the same number of rows on "
        "its first axis.",
        to_string(types_of(batch)));
  }
  return batch.front().shape(0);
}

}  // namespace shoal::detail
