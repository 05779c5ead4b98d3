// One small function, run on a row, then on a batch, then on eight devices.

#include <cstdint>
#include <iostream>

#include "shoal/core.h"

namespace {

using shoal::Array;

/// The dot product of `w` with each window of three elements of `x`.
Array convolve(const Array& x, const Array& w) {
  shoal::Arrays outputs;
  for (std::int64_t i = 0; i + 3 <= x.size(); ++i) outputs.push_back(dot(slice_in_dim(x, i, i + 3), w));
  return stack(outputs);
}

Array share_of_sum(const Array& x, const Array& w) {
  const Array own = convolve(x, w);
  return own / psum(own, "rows");
}

}  // namespace

int main() {
  shoal::configure_cpu({.devices = 8});

  const Array w = shoal::array({2.0F, 3.0F, 4.0F});
  const Array xs = reshape(shoal::arange(40, shoal::DType::f32), {8, 5});
  const Array ws = broadcast_to(w, {8, 3});
  std::cout << "one row:                      " << convolve(xs[0], w) << '\n';

  // vmap turns the function's ops into whole-batch ops on one device.
  std::cout << "vmap, last row:               " << shoal::vmap(convolve)(xs, ws)[7] << '\n';

  // pmap compiles the function and runs one row on each device.
  const auto parallel = shoal::pmap(convolve);
  const Array result = parallel(xs, ws);
  std::cout << "pmap, last row:               " << result[7] << '\n';

  // An argument can go whole to every device instead.
  std::cout << "one shared w, last row:       "
            << shoal::pmap(convolve, {.in_axes = {0, shoal::kBroadcast}})(xs, w)[7] << '\n';

  // Each row of `result` is still on the device that computed it, so using it again copies nothing.
  std::cout << "fed back, first row:          " << parallel(xs, result)[0] << '\n';

  // Naming the mapped axis lets the devices communicate along it.
  std::cout << "share of the sum, first row:  " << shoal::pmap(share_of_sum, {.axis_name = "rows"})(xs, ws)[0]
            << '\n';
}
