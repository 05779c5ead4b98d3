#pragma once

#include <string>
#include <utility>
#include <vector>

#include "shoal/ensemble.h"
#include "shoal/manipulation.h"
#include "shoal/math.h"

namespace shoal::test {

/// Takes two numbers in one column. Their products with `scales` are the logits of "a" and "b".
inline serve::Member scaling(std::string name, const std::vector<float>& scales) {
  return serve::Member::of(
      std::move(name), {DType::f32, {2, 1}, {"a", "b"}}, array(scales),
      [](const Array& weights, const Array& inputs) { return squeeze(inputs, 2) * weights; });
}

}  // namespace shoal::test
