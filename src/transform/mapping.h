#pragma once

// The in_axes and out_axes of vmap and pmap.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "ops/op.h"
#include "shoal/maps.h"

namespace shoal::detail {

/// Where the leaves of the arguments are mapped.
struct Mapping {
  /// Throws unless all mapped axes exist and have one extent.
  Mapping(std::string_view caller, const FlatArguments& arguments, const std::vector<MappedAxis>& in_axes,
          std::optional<std::int64_t> axis_size);

  /// What one instance sees.
  [[nodiscard]] Types instance_types(const Arrays& leaves) const;
  [[nodiscard]] Batched moved_to_front(const Arrays& leaves) const;

  /// By leaf; never negative.
  std::vector<MappedAxis> axes;
  std::int64_t size = 0;
  /// The first leaf that is mapped.
  std::optional<std::size_t> first;
};

/// Where each result gets the mapped axis, given what one instance returns; never negative.
std::vector<MappedAxis> resolve_out_axes(std::string_view caller, const std::vector<MappedAxis>& out_axes,
                                         const Types& results);

/// The argument that holds a leaf.
std::size_t argument_of(const std::vector<std::size_t>& counts, std::size_t leaf);

}  // namespace shoal::detail
