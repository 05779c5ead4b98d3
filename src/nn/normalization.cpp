#include <numeric>
#include <utility>
#include <vector>

#include "base/fail.h"
#include "nn/checks.h"
#include "nn/mask.h"
#include "shoal/collectives.h"
#include "shoal/detail/batch_statistic.h"
#include "shoal/manipulation.h"
#include "shoal/math.h"
#include "shoal/nn.h"

namespace shoal::nn {
namespace {

struct Statistics {
  Array mean, variance, count;
};

// The variance takes a second pass and a second exchange, as E[x^2] - E[x]^2 cancels when the mean is large.
Statistics batch_statistics(const Array& x, const Mask& weights, const std::string& axis_name) {
  std::vector<int> axes(x.shape().size() - 1);
  std::iota(axes.begin(), axes.end(), 0);
  const auto over_instances = [&](const Arrays& sums) {
    return axis_name.empty() ? sums : psum(sums, axis_name);
  };
  const Arrays totals = over_instances({sum(weights.weigh(x), axes), weights.count()});
  const Array divisor = where(totals[1] > 0, totals[1], 1.0);
  const Array center = totals[0] / divisor;
  // The squares are taken around a fixed point, and `drift`, which is zero, makes up for that in every
  // derivative. The gradient then needs no pass of its own to find that the deviations sum to zero.
  const Array drift = center - stop_gradient(center);
  const Arrays squares = over_instances({sum(weights.weigh(square(x - stop_gradient(center))), axes)});
  return {.mean = center, .variance = squares[0] / divisor - square(drift), .count = totals[1]};
}

Array normalize(const BatchNorm& layer, const Array& x, const Array& center, const Array& variance) {
  const Array y = (x - center) * (rsqrt(variance + layer.options.epsilon) * layer.scale) + layer.bias;
  return is_floating(x.dtype()) ? astype(y, x.dtype()) : y;
}

}  // namespace

LayerNorm LayerNorm::init(std::int64_t features, double epsilon) {
  check_size("LayerNorm", "features", features);
  return {.scale = ones({features}), .bias = zeros({features}), .epsilon = epsilon};
}

RmsNorm RmsNorm::init(std::int64_t features, double epsilon) {
  check_size("RmsNorm", "features", features);
  return {.scale = ones({features}), .epsilon = epsilon};
}

BatchNorm BatchNorm::init(std::int64_t features, BatchNormOptions options) {
  check_size("BatchNorm", "features", features);
  if (!(options.momentum >= 0 && options.momentum <= 1)) {
    detail::fail("BatchNorm: the momentum is {}. Choose one from 0 to 1.", options.momentum);
  }
  return {.scale = ones({features}),
          .bias = zeros({features}),
          .running_mean = zeros({features}),
          .running_variance = ones({features}),
          .options = std::move(options)};
}

Array BatchNorm::operator()(const Array& x, const Pass& pass, const Array& mask) {
  check_features("BatchNorm", x, scale.shape(0));
  if (x.ndim() < 2) {
    detail::fail("BatchNorm: the input has shape {}. Add a first axis for the examples.",
                 to_string(x.shape()));
  }
  const Mask weights("BatchNorm", mask, Shape(x.shape().begin(), x.shape().end() - 1), sum_dtype(x.dtype()));
  const Array kept = weights.keep(x);
  if (!pass.is_training()) return evaluate(kept);

  const Statistics batch = batch_statistics(kept, weights, options.axis_name);
  // One value has no variance, as in a last batch of one example. Its statistics are then dropped by an op,
  // so that all shards of a mesh make the same exchanges.
  const bool has_several = x.size() > scale.size() || !options.axis_name.empty();
  const Array is_counted = full({}, has_several ? 1 : 0, DType::boolean);
  const auto moved = [&](const Array& running, const Array& seen) {
    const Array blend = options.momentum * running + (1 - options.momentum) * seen;
    // With the mark, frozen statistics are still frozen when the loss calls this layer again.
    return detail::batch_statistic(
        stop_gradient(where(is_counted & (batch.count > 0), astype(blend, running.dtype()), running)),
        running);
  };
  const auto chosen = [&](const Array& running, const Array& seen) {
    const Array settled = stop_gradient(astype(running, seen.dtype()));
    return detail::batch_statistic(has_several ? seen : where(is_counted, seen, settled), settled);
  };
  const Array center = chosen(running_mean, batch.mean);
  const Array variance = chosen(running_variance, batch.variance);
  running_mean = moved(running_mean, batch.mean);
  running_variance = moved(running_variance, batch.variance);
  return normalize(*this, kept, center, variance);
}

Array BatchNorm::evaluate(const Array& x) const {
  check_features("BatchNorm", x, scale.shape(0));
  return normalize(*this, x, stop_gradient(running_mean), stop_gradient(running_variance));
}

}  // namespace shoal::nn
