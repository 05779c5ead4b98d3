#pragma once

namespace shoal::detail {

// GPT-2's approximation is x * sigmoid(kGeluLinear * x + kGeluCubic * x^3), which equals its tanh form.
inline constexpr double kGeluLinear = 1.5957691216057308;  // 2 * sqrt(2 / pi)
inline constexpr double kGeluCubic = kGeluLinear * 0.044715;

}  // namespace shoal::detail
