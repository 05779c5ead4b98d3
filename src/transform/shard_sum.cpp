// Each busy device takes a run of consecutive shards and adds up the whole subtrees of the reduction tree
// that lie within it. One last pass, shared by all threads, adds what is left in the order of that tree.

#include "shoal/shard_sum.h"

#include <algorithm>

#include "base/numeric.h"
#include "base/profile.h"
#include "compile/compile.h"
#include "ops/rules.h"
#include "transform/invocation.h"
#include "transform/mesh.h"
#include "transform/signature_cache.h"
#include "transform/tree_trace.h"

namespace shoal::detail {
namespace {

/// The sum over the shards [begin, end).
struct Partial {
  std::int64_t begin, end;
  Arrays leaves;
};

RowRange rows_of(std::int64_t shard, std::int64_t shards, std::int64_t rows) {
  const auto start = [&](std::int64_t index) {
    return index * (rows / shards) + std::min(index, rows % shards);
  };
  return {start(shard), start(shard + 1)};
}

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

bool are_siblings(const Partial& left, const Partial& right, std::int64_t shards) {
  const std::int64_t width = left.end - left.begin;
  return left.begin % (2 * width) == 0 && right.end == std::min(left.end + width, shards);
}

void check_alike(std::span<const Partial> parts) {
  for (const Partial& other : parts) {
    if (std::ranges::equal(parts.front().leaves, other.leaves, &Type::matches, type_of, type_of)) continue;
    fail(
        "shard_sum: one shard gives ({}) and another ({}). Sum over the rows, so that the result does not "
        "depend on their number.",
        to_string(types_of(parts.front().leaves)), to_string(types_of(other.leaves)));
  }
}

}  // namespace

struct ShardSumEngine::State {
  struct Compiled {
    Program program;
    std::any skeleton;
  };

  const Compiled& compiled(const ShardCall& call, const Backend& backend) {
    return shard_programs.get(call.arguments, [&] {
      std::any skeleton;
      const Closure closure =
          trace(types_of(call.arguments.leaves), keeping_skeleton(call.function, skeleton));
      return Compiled{compile(*without_pmaps(*closure.graph), backend), std::move(skeleton)};
    });
  }

  /// Adds `parts` in one pass over memory, in place.
  Partial merge(std::span<const Partial> parts, DeviceImpl& device, const RunContext& context) {
    if (parts.size() == 1) return parts.front();
    check_alike(parts);
    FlatArguments all{{}, {}, {}, &typeid(Partial)};
    for (const Partial& partial : parts) {
      all.leaves.insert(all.leaves.end(), partial.leaves.begin(), partial.leaves.end());
      // Two parts are added alike wherever they lie in the tree.
      if (parts.size() > 2) all.structure += fmt::format("{};", partial.end);
    }
    const Mask donated(all.leaves.size(), true);
    const Program& program = merge_programs.get(all, [&] {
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
            run_program(program, all.leaves, donated, device, context)};
  }

  ShardSumOptions options;
  SignatureCache<Compiled> shard_programs;
  SignatureCache<Program> merge_programs;
};

ShardSumEngine::ShardSumEngine(ShardSumOptions options) : state_(std::make_shared<State>()) {
  if (options.shards < 1) fail("shard_sum: shards is {}. Use 1 or more.", options.shards);
  state_->options = std::move(options);
}

FlatResult ShardSumEngine::operator()(std::int64_t rows,
                                      const std::function<ShardCall(RowRange)>& prepare) const {
  if (rows < 0) fail("shard_sum: the batch has {} rows. Use 0 or more.", rows);
  const ShardSumOptions& options = state_->options;
  const std::int64_t shards = std::clamp<std::int64_t>(rows, 1, options.shards);
  FlatResult result;
  if (is_tracing()) {
    std::vector<Partial> parts;
    for (std::int64_t shard = 0; shard < shards; ++shard) {
      const ShardCall call = prepare(rows_of(shard, shards, rows));
      parts.push_back(
          {shard, shard + 1, keeping_skeleton(call.function, result.skeleton)(call.arguments.leaves)});
    }
    check_alike(parts);
    result.leaves = add_subtrees(parts);
    return result;
  }

  const std::vector<Device> chosen = distinct_devices("shard_sum", options.devices);
  const std::int64_t lanes = std::min(shards, std::ssize(chosen));
  std::vector<Worker*> workers;
  for (std::int64_t lane = 1; lane < lanes; ++lane) workers.push_back(chosen[lane].impl().workers().front());
  std::vector<std::vector<Partial>> subtrees(lanes);
  run_together(workers, options.wait, [&](int lane) {
    std::vector<Device> lenders;
    for (std::int64_t index = lane; index < std::ssize(chosen); index += lanes)
      lenders.push_back(chosen[index]);
    DeviceImpl& device = lenders.front().impl();
    const Team team = team_of(lenders);
    const RunContext context{team, options.wait, nullptr, device.name()};
    std::vector<Partial>& own = subtrees[lane];
    const RowRange run = rows_of(lane, lanes, shards);
    for (std::int64_t shard = run.begin; shard < run.end; ++shard) {
      const ShardCall call = prepare(rows_of(shard, shards, rows));
      const State::Compiled& compiled = state_->compiled(call, device.backend());
      if (shard == 0) result.skeleton = compiled.skeleton;
      own.push_back(
          {shard, shard + 1, run_program(compiled.program, call.arguments.leaves, {}, device, context)});
      while (own.size() > 1 && are_siblings(own[own.size() - 2], own.back(), shards)) {
        own[own.size() - 2] = state_->merge(std::span(own).last(2), device, context);
        own.pop_back();
      }
    }
  });

  std::vector<Partial> parts;
  for (std::vector<Partial>& own : subtrees) std::ranges::move(own, std::back_inserter(parts));
  result.leaves =
      state_
          ->merge(parts, chosen.front().impl(), {team_of(chosen), options.wait, nullptr, kCommunicationTrack})
          .leaves;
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
