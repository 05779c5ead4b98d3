#pragma once

#include <any>
#include <utility>

#include "ops/trace.h"
#include "shoal/detail/flat.h"

namespace shoal::detail {

/// `function` on flat arrays. Each call leaves the skeleton of its result in `skeleton`.
inline auto keeping_skeleton(const TreeFunction& function, std::any& skeleton) {
  return [&function, &skeleton](const Arrays& leaves) {
    FlatResult result = function(leaves);
    skeleton = std::move(result.skeleton);
    return std::move(result.leaves);
  };
}

}  // namespace shoal::detail
