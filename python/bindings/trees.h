#pragma once

// The structure of a tree stays in Python. Where the engine caches a result's, it keeps only a number.

#include <any>
#include <functional>
#include <utility>

#include "shoal/detail/flat.h"

namespace shoal::python {

using Numbered = std::pair<Arrays, int>;
using NumberedFunction = std::function<Numbered(const Arrays&)>;

/// The result refers to `function`.
inline detail::TreeFunction as_tree(const NumberedFunction& function) {
  return [&](const Arrays& leaves) {
    auto [outputs, number] = function(leaves);
    return detail::FlatResult{std::move(outputs), number};
  };
}

inline Numbered numbered(detail::FlatResult result) {
  return {std::move(result.leaves), std::any_cast<int>(result.skeleton)};
}

}  // namespace shoal::python
