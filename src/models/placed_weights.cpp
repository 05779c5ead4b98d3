#include "models/placed_weights.h"

#include <algorithm>

#include "base/fail.h"
#include "base/text.h"
#include "shoal/detail/usable_memory.h"
#include "shoal/maps.h"
#include "shoal/model_family.h"
#include "shoal/sharding.h"

namespace shoal::detail {
namespace {

constexpr const char* kTensorAxis = "tensor";

/// The axis along which `count` devices share the leaf evenly, if there is one.
std::optional<int> split_axis(const TensorSplits& splits, const std::string& path, const Array& leaf,
                              std::int64_t count) {
  std::optional<int> axis;
  for (const TensorSplits::Rule& rule : splits.rules()) {
    if (rule.matches(path)) axis = rule.axis < 0 ? rule.axis + leaf.ndim() : rule.axis;
  }
  return axis && leaf.shape(*axis) % count == 0 ? axis : std::nullopt;
}

}  // namespace

PlacedWeights PlacedWeights::place(const models::Network& network, const std::vector<Device>& devices) {
  const std::vector<Device> all = devices.empty() ? shoal::devices() : devices;
  const DeviceMemory memory = all.front().memory();
  const std::int64_t own = memory.limit > 0 ? memory.limit : memory.of_card;
  const std::int64_t room = own > 0 ? own : usable_memory();
  const TensorSplits splits = models::tensor_splits(network.architecture().spec());
  const std::vector<std::string> paths = tree_paths(network);
  Arrays leaves = tree_leaves(network);
  const auto bytes_on_each_of = [&](std::int64_t count) {
    std::int64_t bytes = 0;
    for (std::size_t i = 0; i < leaves.size(); ++i)
      bytes += static_cast<std::int64_t>(leaves[i].nbytes()) /
               (split_axis(splits, paths[i], leaves[i], count) ? count : 1);
    return bytes;
  };
  // A fifth stays free for the activations and the cache, where that can be had.
  std::int64_t count = 1;
  for (std::int64_t more = 2; more <= std::ssize(all) && own > 0 && bytes_on_each_of(count) > room / 5 * 4;
       ++more) {
    if (bytes_on_each_of(more) < bytes_on_each_of(count)) count = more;
  }
  const std::int64_t spare = room - bytes_on_each_of(count);
  if (spare < 0 && room > 0) {
    fail<OutOfMemory>(
        "out of memory: the weights take {} on each of {} device(s), which have {}. Use more devices or "
        "memory.",
        format_bytes(bytes_on_each_of(count)), count, format_bytes(room));
  }
  if (count == 1) return {shoal::device_put(leaves, all.front()), all, spare};
  const sharding::Mesh mesh = make_mesh({count}, {kTensorAxis}, all);
  for (std::size_t i = 0; i < leaves.size(); ++i) {
    sharding::PartitionSpec spec;
    if (const std::optional<int> axis = split_axis(splits, paths[i], leaves[i], count)) {
      spec.axes.resize(*axis, std::vector<std::string>());
      spec.axes.emplace_back(kTensorAxis);
    }
    leaves[i] = device_put_on_mesh(leaves[i], {mesh, spec});
  }
  return {std::move(leaves), {}, spare};
}

}  // namespace shoal::detail
