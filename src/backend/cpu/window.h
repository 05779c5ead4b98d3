#pragma once

#include <cstddef>
#include <cstdint>

#include "graph/attributes.h"

namespace shoal::detail::cpu {

/// How a window slides along one spatial axis.
struct WindowAxis {
  /// The extent that it slides over, without padding.
  std::int64_t input;
  /// The number of places where it stops.
  std::int64_t output;
  std::int64_t taps;
  std::int64_t stride;
  std::int64_t dilation;
  std::int64_t padding_before;

  /// The input position under `tap` at output `position`. It may lie in the padding.
  [[nodiscard]] std::int64_t source(std::int64_t position, std::int64_t tap) const {
    return position * stride + tap * dilation - padding_before;
  }
};

/// A window over images [batch, height, width, channels].
struct Window {
  WindowAxis y;
  WindowAxis x;

  /// `input` and `output` are the shapes of the forward op; `taps` starts with the window's height and width.
  static Window of(const Attributes& attributes, const Shape& input, const Shape& output, const Shape& taps) {
    const auto axis = [&](std::size_t i) -> WindowAxis {
      return {.input = input[1 + i],
              .output = output[1 + i],
              .taps = taps[i],
              .stride = attributes.integers("stride")[i],
              .dilation = attributes.find("dilation") != nullptr ? attributes.integers("dilation")[i] : 1,
              .padding_before = attributes.integers("padding")[2 * i]};
    };
    return {axis(0), axis(1)};
  }
};

}  // namespace shoal::detail::cpu
