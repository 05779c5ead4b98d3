#pragma once

#include <cstdint>
#include <optional>

#include "backend/cpu/bf16_kernels.h"
#include "backend/cpu/window.h"
#include "runtime/kernel.h"

namespace shoal::detail::cpu {

/// The ops "conv", "conv_input_grad" and "conv_weight_grad".
enum class ConvolutionKind : std::uint8_t { forward, input_gradient, weight_gradient };

/// A convolution of one group, for a kernel that takes 16 multiplications where the definition has 36.
struct WinogradOp {
  /// Nothing unless the window is a plain 3x3 one, with enough channels and pixels to repay the method. `x`
  /// and `y` are the shapes of the forward op.
  static std::optional<WinogradOp> if_it_pays(ConvolutionKind kind, const Window& window, const Shape& x,
                                              const Shape& y);

  [[nodiscard]] KernelPtr bind() const;

  ConvolutionKind kind;
  /// The images that the windows slide over, and those with a pixel for each window.
  Shape source, result;
  /// Where the first window starts in the source.
  std::int64_t top, left;
  /// Whether the images are small beside the weights.
  bool has_few_tiles;
  /// Whether the weights, or their gradient, lie [outputs, inputs, height, width].
  bool oihw = false;
  /// If it is given, the points are rounded to bf16 for their products.
  const Bf16Kernel* in_bf16 = nullptr;
};

}  // namespace shoal::detail::cpu
