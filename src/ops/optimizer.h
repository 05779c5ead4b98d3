#pragma once

// The composites of optimizer updates. Each is one instruction of a fused loop.

#include "shoal/array.h"

namespace shoal::detail {

/// decay * average + (1 - decay) * x.
Array moving_average(const Array& average, const Array& x, double decay);
/// decay * average + (1 - decay) * x^2.
Array moving_square(const Array& average, const Array& x, double decay);

/// step_size * mean / (sqrt(square * square_scale) + epsilon) + decay * weight.
Array adam_step(const Array& mean, const Array& square, const Array& weight, const Array& step_size,
                const Array& square_scale, double epsilon, const Array& decay);

/// A scalar.
Array sum_of_squares(const Array& x);

}  // namespace shoal::detail
