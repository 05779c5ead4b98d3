#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "shoal/cancellation.h"
#include "shoal/detail/flat.h"
#include "shoal/device.h"
#include "shoal/manipulation.h"

namespace shoal {

/// How much of a sum over devices or processes travels at a time. It never changes the result.
inline constexpr std::int64_t kDefaultBucketBytes = std::int64_t{4} << 20;

struct ShardSumOptions {
  /// How many parts a batch is cut into. The result depends on this, and not on the devices.
  int shards = 1;
  /// All devices when empty. Devices that get no shard lend their threads to those that do.
  std::vector<Device> devices{};
  WaitLimit wait{};
  /// In a job of several processes, they share the shards unless this is set.
  bool this_process_only = false;
  /// How much of the result travels between processes at a time, while the rest is still being computed.
  std::int64_t bucket_bytes = kDefaultBucketBytes;
  /// Moves shards from slower processes to faster ones.
  bool balance = true;
};

/// The rows [begin, end) of a batch.
struct RowRange {
  std::int64_t begin = 0, end = 0;
};

namespace detail {

/// One shard's arguments, and the function on them.
struct ShardCall {
  FlatArguments arguments;
  TreeFunction function;
};

class ShardSumEngine {
 public:
  explicit ShardSumEngine(ShardSumOptions options);
  FlatResult operator()(std::int64_t rows, const std::function<ShardCall(RowRange)>& prepare) const;
  [[nodiscard]] std::vector<std::string> compile_reasons() const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

/// Part `index` of `total` items cut into `parts` runs whose lengths differ by at most one, longer ones
/// first.
RowRange even_part(std::int64_t index, std::int64_t parts, std::int64_t total);

/// The common first extent of the leaves.
std::int64_t row_count(const Arrays& batch);

}  // namespace detail

/// See `shard_sum`.
template <class Function>
class ShardSum {
 public:
  ShardSum(Function function, ShardSumOptions options)
      : function_(std::move(function)), engine_(std::move(options)) {}

  /// Cuts every leaf of `batch` along its first axis.
  template <class Shared, class Batch>
  auto operator()(const Shared& shared, const Batch& batch) const {
    return over_rows(shared, detail::row_count(tree_leaves(batch)), [&](RowRange rows) {
      return tree_map([&](const Array& leaf) { return slice_in_dim(leaf, rows.begin, rows.end); }, batch);
    });
  }

  /// Gets each shard from `load(RowRange)`, which is called on several threads at once.
  template <class Shared, class Load>
  auto over_rows(const Shared& shared, std::int64_t rows, const Load& load) const {
    using Batch = std::invoke_result_t<const Load&, RowRange>;
    return detail::unflatten_result<detail::ResultOf<Function, Shared, Batch>>(
        engine_(rows, [&](RowRange range) {
          Batch part = load(range);
          detail::FlatArguments arguments = detail::flatten_arguments(shared, part);
          return detail::ShardCall{std::move(arguments),
                                   [this, &shared, part = std::move(part)](const Arrays& leaves) {
                                     return detail::flatten_function(function_, shared, part)(leaves);
                                   }};
        }));
  }

  [[nodiscard]] std::size_t compile_count() const { return compile_reasons().size(); }
  [[nodiscard]] std::vector<std::string> compile_reasons() const { return engine_.compile_reasons(); }

 private:
  Function function_;
  detail::ShardSumEngine engine_;
};

/// Sums `function(shared, shard)` over the shards of a batch, with the same bits on any number of devices.
///
/// The batch is cut into `shards` runs of rows whose lengths differ by at most one, longer ones first.
/// `function` is traced once per length, which `compile_count` counts. Its results are added pairwise by
/// shard index, ((0+1)+(2+3))+..., and empty shards are left out. Return sums and a count rather than means,
/// and divide afterwards.
///
/// In a job, every process makes the call with the same arguments, computes some shards, and gets the sum.
template <class Function>
ShardSum<Function> shard_sum(Function function, ShardSumOptions options) {
  return {std::move(function), std::move(options)};
}

}  // namespace shoal
