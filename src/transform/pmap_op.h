#pragma once

// pmap inside another transform.

#include <cstddef>
#include <string>
#include <string_view>

#include "base/function_ref.h"
#include "ops/op.h"

namespace shoal::detail {

inline constexpr std::string_view kPmapOp = "pmap";

/// The attributes of the op. Its inputs are the arrays that are mapped on their first axis, then the
/// captures; its outputs are stacked on a new first axis.
struct PmapForm {
  explicit PmapForm(const Attributes& attributes);

  MapAxis axis;
  /// Their names, with commas between.
  std::string devices;
  std::size_t mapped;
  GraphPtr body;
};

/// Records `body` over the rows of `mapped`.
Arrays pmap_arrays(const MapAxis& axis, const std::string& devices, const Arrays& mapped,
                   FunctionRef<Arrays(const Arrays&)> body);

}  // namespace shoal::detail
