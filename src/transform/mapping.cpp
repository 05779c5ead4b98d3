#include "transform/mapping.h"

#include "ops/rules.h"

namespace shoal::detail {

Mapping::Mapping(std::string_view caller, const FlatArguments& arguments,
                 const std::vector<MappedAxis>& in_axes, std::optional<std::int64_t> axis_size)
    : size(axis_size.value_or(0)) {
  if (in_axes.size() != 1 && in_axes.size() != arguments.counts.size()) {
    fail("{}: in_axes has {} entries for {} arguments. Give one for each, or one for all.", caller,
         in_axes.size(), arguments.counts.size());
  }
  if (size < 0) fail("{}: axis_size is {}. Give the number of instances.", caller, size);
  axes.reserve(arguments.leaves.size());
  for (std::size_t argument = 0; argument < arguments.counts.size(); ++argument) {
    axes.resize(axes.size() + arguments.counts[argument], in_axes[in_axes.size() == 1 ? 0 : argument]);
  }
  for (std::size_t leaf = 0; leaf < axes.size(); ++leaf) {
    MappedAxis& axis = axes[leaf];
    if (!axis) continue;
    const Type& type = type_of(arguments.leaves[leaf]);
    if (*axis < -type.rank() || *axis >= type.rank()) {
      fail(
          "{}: argument {} is {}, which has no axis {} to map. Choose another in in_axes, or kBroadcast to "
          "give every instance all of it.",
          caller, argument_of(arguments.counts, leaf), to_string(type), *axis);
    }
    if (*axis < 0) *axis += type.rank();
    const std::int64_t rows = type.shape[*axis];
    if (!first && !axis_size) size = rows;
    if (rows != size) {
      fail(
          "{}: argument {} has {} rows on its mapped axis, but {} {}. Give all mapped axes one extent, or "
          "use kBroadcast in in_axes.",
          caller, argument_of(arguments.counts, leaf), rows,
          first ? fmt::format("argument {} has", argument_of(arguments.counts, *first)) : "axis_size is",
          size);
    }
    first = first.value_or(leaf);
  }
  if (!first && !axis_size) fail("{}: no argument is mapped. Map one in in_axes, or set axis_size.", caller);
}

Types Mapping::instance_types(const Arrays& leaves) const {
  Types types = types_of(leaves);
  for (std::size_t leaf = 0; leaf < types.size(); ++leaf) {
    if (const MappedAxis axis = axes[leaf]) types[leaf].shape.erase(types[leaf].shape.begin() + *axis);
  }
  return types;
}

Batched Mapping::moved_to_front(const Arrays& leaves) const {
  Batched moved;
  for (std::size_t leaf = 0; leaf < leaves.size(); ++leaf) {
    const MappedAxis axis = axes[leaf];
    moved.values.push_back(axis ? moveaxis(leaves[leaf], *axis, 0) : leaves[leaf]);
    moved.mapped.push_back(axis.has_value());
  }
  return moved;
}

std::vector<MappedAxis> resolve_out_axes(std::string_view caller, const std::vector<MappedAxis>& out_axes,
                                         const Types& results) {
  if (out_axes.size() != 1 && out_axes.size() != results.size()) {
    fail("{}: out_axes has {} entries for a result of {} leaves. Give one for each, or one for all.", caller,
         out_axes.size(), results.size());
  }
  std::vector<MappedAxis> axes;
  for (const Type& result : results) {
    MappedAxis& axis = axes.emplace_back(out_axes[out_axes.size() == 1 ? 0 : axes.size()]);
    if (axis) axis = resolve_axis(fmt::format("{}: out_axes", caller), *axis, result.rank() + 1);
  }
  return axes;
}

std::size_t argument_of(const std::vector<std::size_t>& counts, std::size_t leaf) {
  std::size_t argument = 0;
  for (; leaf >= counts[argument]; ++argument) leaf -= counts[argument];
  return argument;
}

}  // namespace shoal::detail
