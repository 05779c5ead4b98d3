// Data-parallel linear regression: each of eight devices holds a part of the data and a copy of the model.

#include <iomanip>
#include <iostream>
#include <utility>

#include "shoal/core.h"

namespace {

using shoal::Array;
namespace rng = shoal::random;

struct Line {
  Array weight, bias;
  SHOAL_FIELDS(weight, bias)
};

Array loss(const Line& line, const Array& x, const Array& y) {
  return mean(square(line.weight * x + line.bias - y));
}

/// What one device does. All apply the same mean gradient, so their copies stay equal.
std::pair<Line, Array> update(const Line& line, const Array& x, const Array& y) {
  const auto [value, gradient] = shoal::value_and_grad(loss)(line, x, y);
  const auto descend = [](const Array& parameter, const Array& slope) { return parameter - 0.05 * slope; };
  return {shoal::tree_map(descend, line, shoal::pmean(gradient, "data")), shoal::pmean(value, "data")};
}

Line least_squares(const Array& x, const Array& y) {
  const Array weight = mean((x - mean(x)) * (y - mean(y))) / var(x);
  return {weight, mean(y) - weight * mean(x)};
}

void print(const char* label, const Line& line) {
  std::cout << label << "weight " << line.weight.item<float>() << ", bias " << line.bias.item<float>()
            << '\n';
}

}  // namespace

int main() {
  shoal::configure_cpu({.devices = 8});
  std::cout << std::fixed << std::setprecision(4);

  const Array keys = rng::split(rng::key(0));
  const Array x = rng::normal(keys[0], {1024});
  const Array y = 2 * x - 1 + 0.5 * rng::normal(keys[1], {1024});

  // From here on, the data and the model stay on the devices.
  const Array x_parts = shard(x);
  const Array y_parts = shard(y);
  Line copies = shoal::replicate(Line{shoal::zeros({}), shoal::zeros({})});

  const auto parallel_update = shoal::pmap(update, {.axis_name = "data", .donate_argnums = {0}});
  for (int step = 0; step < 200; ++step) {
    const auto [next, value] = parallel_update(copies, x_parts, y_parts);
    copies = next;
    if (step % 40 == 0) std::cout << "step " << step << ": loss " << value[0].item<float>() << '\n';
  }

  print("gradient descent: ", {copies.weight[0], copies.bias[0]});
  print("least squares:    ", least_squares(x, y));
}
