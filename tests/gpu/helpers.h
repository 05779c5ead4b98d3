#pragma once

#include <functional>
#include <vector>

#include <dlfcn.h>

#include "ops/properties.h"
#include "shoal/core.h"
#include "support/checks.h"

namespace shoal::test {

inline Device gpu() { return find_device("gpu:0"); }
inline Device cpu() { return find_device("cpu:0"); }

inline std::vector<Device> gpus(int count) {
  std::vector<Device> first;
  for (int index = 0; index < count; ++index) first.push_back(find_device("gpu:" + std::to_string(index)));
  return first;
}

inline Arrays run_on(const Device& device, const Function& function, const Arrays& inputs) {
  return jit(function, {.devices = {device}})(inputs);
}

inline ::testing::AssertionResult agrees_with_cpu(const Function& function, const Arrays& inputs,
                                                  Accuracy accuracy) {
  return all_match(run_on(gpu(), function, inputs), run_on(cpu(), function, inputs), accuracy);
}

/// On the host.
inline Array drawn_array(const Shape& shape, unsigned seed = 0, DType dtype = DType::f32, double low = -3,
                         double high = 3) {
  return to_array(draw({drawn(shape, low, high)}, dtype, seed).front());
}

inline double distance(const Array& x, const Array& y) { return sqrt(sum(square(x - y))).item<double>(); }

/// A function of the simulator. Null on a real card.
template <class Signature>
Signature* simulator_hook(const char* name) {
  return reinterpret_cast<Signature*>(dlsym(RTLD_DEFAULT, name));
}

inline bool is_simulated() { return simulator_hook<void(bool)>("simulated_stall") != nullptr; }

}  // namespace shoal::test
