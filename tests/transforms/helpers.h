#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include <gmock/gmock.h>

#include "shoal/core.h"
#include "support/checks.h"

namespace shoal::test {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;

// Transforms are templates of the function's type. Going through these two keeps the suite quick to build.
using Unary = std::function<Array(const Array&)>;
using Binary = std::function<Array(const Array&, const Array&)>;

inline const Unary kTotal = [](const Array& x) { return psum(x, "i"); };

inline Array floats(const std::vector<float>& values) { return array(values); }
inline std::vector<double> values_of(const Array& x) { return x.to_vector<double>(); }

/// 0, 1, 2, ... in `shape`.
inline Array counting(const Shape& shape) { return reshape(arange(element_count(shape), DType::f32), shape); }

inline Array noise(const Shape& shape, std::uint64_t seed = 0, DType dtype = DType::f32) {
  return astype(random::normal(random::key(seed), shape), dtype);
}

inline std::vector<Device> first_devices(int count) { return {devices().begin(), devices().begin() + count}; }

/// The identity on one f32 array, which shows `visit` the elements whenever it runs.
inline Unary probe(const std::function<void(std::span<const float>)>& visit, bool has_effects = true) {
  static int count = 0;
  const CustomOp op({
      .name = "probe" + std::to_string(count++),
      .infer = [](const std::vector<ArraySpec>& inputs) { return inputs; },
      .kernel =
          [=](const HostInputs& inputs, const HostOutputs& outputs) {
            visit(inputs[0].values<float>());
            std::ranges::copy(inputs[0].bytes, outputs[0].bytes.begin());
          },
      .vjp = [](const Arrays&, const Arrays&, const Arrays& cotangents) { return cotangents; },
      .has_effects = has_effects,
  });
  return [=](const Array& x) { return op({x})[0]; };
}

inline int occurrences(const std::string& text, const std::string& fragment) {
  int count = 0;
  for (auto at = text.find(fragment); at != std::string::npos; at = text.find(fragment, at + 1)) ++count;
  return count;
}

}  // namespace shoal::test
