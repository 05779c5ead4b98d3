#include "spmd/shard_program.h"

#include <algorithm>

#include "compile/compile.h"
#include "ops/rules.h"
#include "ops/trace.h"
#include "runtime/process_group.h"

namespace shoal::detail {

const Program* ShardProgram::find(std::size_t earlier) const {
  const std::lock_guard lock(mutex_);
  const auto known = programs_.find(earlier);
  return known != programs_.end() ? &known->second : nullptr;
}

bool ShardProgram::has_compiled(std::size_t earlier) const { return find(earlier) != nullptr; }

const Program& ShardProgram::adding_to(std::size_t earlier) const {
  if (const Program* known = find(earlier)) return *known;
  const std::lock_guard compiling(compile_mutex_);
  if (const Program* known = find(earlier)) return *known;
  Program program = earlier == 0 ? compile(*graph_, backend_) : compile_adding_to(earlier);
  const std::lock_guard lock(mutex_);
  return programs_.emplace(earlier, std::move(program)).first->second;
}

Program ShardProgram::compile_adding_to(std::size_t earlier) const {
  const Types results = outputs();
  Types inputs = graph_->input_types();
  const std::size_t arguments = inputs.size();
  for (std::size_t i = 0; i < earlier; ++i) inputs = joined(inputs, results);
  Mask donated(arguments, false);
  donated.resize(inputs.size(), true);

  // Each addition follows the node that gives its term, which lets the term's memory go at once.
  std::multimap<ValueId, std::size_t> places;
  for (std::size_t i = 0; i < results.size(); ++i) places.emplace(graph_->outputs()[i], i);
  const Closure closure = trace(inputs, [&](const Arrays& leaves) {
    Arrays sums(results.size());
    const auto add = [&](std::size_t place, Array sum) {
      for (std::size_t i = earlier; i-- > 0;) sum = leaves[arguments + i * results.size() + place] + sum;
      sums[place] = std::move(sum);
    };
    const Arrays terms =
        replay(*graph_, part(leaves, 0, arguments), [&](const Node& node, const Arrays& operands) {
          Arrays values = apply_op(find_op(node.op), node.attributes, operands);
          for (std::size_t i = 0; i < values.size(); ++i) {
            for (auto [place, end] = places.equal_range(node.outputs[i]); place != end; ++place)
              add(place->second, values[i]);
          }
          return values;
        });
    for (std::size_t place = 0; place < sums.size(); ++place) {
      if (!sums[place].defined()) add(place, terms[place]);
    }
    return sums;
  });
  return compile(*closure.graph, backend_, donated);
}

std::size_t ShardProgram::arena_bytes() const {
  const std::lock_guard lock(mutex_);
  std::size_t largest = 0;
  for (const auto& [earlier, program] : programs_) largest = std::max(largest, program.arena_bytes);
  return largest;
}

std::size_t subtrees_completed(std::int64_t shard, std::int64_t first, std::int64_t shards) {
  if (shard == first) return 0;
  return subtrees_within({first, shard}, shards).size() + 1 -
         subtrees_within({first, shard + 1}, shards).size();
}

}  // namespace shoal::detail
