#pragma once

// Arrays whose shards lie on the devices of a mesh. pmap, jit, shard_map and the Trainer all use this form.

#include <optional>
#include <span>
#include <vector>

#include "base/function_ref.h"
#include "ops/storage.h"
#include "shoal/sharding.h"

namespace shoal::detail {

/// Takes `axis` as `groups` equal groups, and keeps the indices [start, start + length) of each.
struct Cut {
  int axis = 0;
  std::int64_t groups = 1, start = 0, length = 0;

  friend bool operator==(const Cut&, const Cut&) = default;
};

/// Which elements of an array one rank holds.
struct ShardIndex {
  /// Each cuts what the earlier ones have left.
  std::vector<Cut> cuts{};
  /// Of the ranks that hold these elements, this is the first. Such shards make up the whole array.
  bool is_first_replica = true;

  friend bool operator==(const ShardIndex&, const ShardIndex&) = default;
};

struct ShardLayout {
  /// If it spans processes, it lists only the devices of this one.
  sharding::Mesh mesh;
  /// By rank, for all processes.
  std::vector<ShardIndex> indices{};
  /// The same in users' terms, if the shards are even.
  std::optional<sharding::PartitionSpec> spec{};
  /// Whether `jit` runs a function of the array on `mesh`, rather than gather it.
  bool partitions_jit = false;
};

/// The index of the process that holds the shard of `rank`.
inline int process_of(const ShardLayout& layout, int rank) {
  return rank / static_cast<int>(layout.mesh.devices.size());
}

/// The layout of `x` if `jit` partitions by it, and otherwise null.
inline const ShardLayout* layout_for_jit(const Array& x) {
  const auto* sharded = held_as<Sharded>(x);
  return sharded != nullptr && sharded->layout->partitions_jit ? sharded->layout.get() : nullptr;
}

/// `mesh`, once it is checked, or if it is empty the one that `set_mesh` was given.
sharding::Mesh mesh_or_default(std::string_view caller, const sharding::Mesh& mesh);

Type after_cuts(Type whole, std::span<const Cut> cuts);
Array after_cut(const Array& whole, const Cut& cut);
/// Where the elements that `cuts` keep lie in the whole array, in their order.
std::vector<ElementRun> runs_of(const Shape& whole, std::span<const Cut> cuts);
/// Copies a shard's elements to their places in the `whole` array of `type`.
void place_shard(const Type& type, std::span<const Cut> cuts, const std::byte* shard,
                 std::span<std::byte> whole);

/// Null unless `x` has such a shard in this process. That of `rank` is preferred.
const Stored* find_shard(const Array& x, std::span<const Cut> cuts, std::size_t rank = 0);
/// The elements of `x` that `cuts` keep. They are copied only if they do not lie together already.
Stored shard_of(const Array& x, std::span<const Cut> cuts, std::size_t rank);
/// New memory on `device`, whose content the host writes.
Stored written_on(DeviceImpl& device, std::size_t bytes, FunctionRef<void(std::span<std::byte>)> write);
/// Puts this process's shards of `x` on their devices. Of a deferred array, each reads only its own.
Sharded distribute(const Array& x, ShardLayoutPtr layout, int first_rank = 0);

/// See `read_elements`. It takes no device's memory, and throws if another process has some of the array.
void read_sharded(const Array& x, std::span<const ElementRun> runs, std::span<std::byte> destination);

}  // namespace shoal::detail
