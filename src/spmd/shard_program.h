#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <utility>

#include "graph/graph.h"
#include "runtime/backend.h"
#include "runtime/program.h"

namespace shoal::detail {

/// The function of `shard_sum`, compiled for one kind of shard.
///
/// A shard that completes subtrees of the sum adds its results to their left halves as it computes them. So
/// it needs no memory for a whole result of its own, and each term is still in the cache when it is added.
class ShardProgram {
 public:
  ShardProgram(GraphPtr graph, const Backend& backend) : graph_(std::move(graph)), backend_(backend) {}

  /// Takes the function's arguments and then `earlier` results, which are donated. Gives
  /// earlier[0] + (earlier[1] + ... + its own result). Each is compiled when it is first needed.
  [[nodiscard]] const Program& adding_to(std::size_t earlier) const;
  [[nodiscard]] bool has_compiled(std::size_t earlier) const;

  /// The largest of those that are compiled so far.
  [[nodiscard]] std::size_t arena_bytes() const;
  [[nodiscard]] Types outputs() const { return graph_->output_types(); }

 private:
  [[nodiscard]] const Program* find(std::size_t earlier) const;
  [[nodiscard]] Program compile_adding_to(std::size_t earlier) const;

  GraphPtr graph_;
  const Backend& backend_;
  /// The first is held while compiling, and the second only while `programs_` is used.
  mutable std::mutex compile_mutex_, mutex_;
  mutable std::map<std::size_t, Program> programs_;
};

/// How many subtrees of the sum over `shards` shards end with `shard`, have more than it, and start no sooner
/// than at `first`.
std::size_t subtrees_completed(std::int64_t shard, std::int64_t first, std::int64_t shards);

}  // namespace shoal::detail
