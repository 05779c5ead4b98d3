#pragma once

// Products, convolutions, pooling, and the composites that neural networks are made of.

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "shoal/array.h"

namespace shoal {

/// NumPy's matmul: leading axes broadcast, and a vector is a row on the left or a column on the right.
Array matmul(const Array& a, const Array& b);
/// NumPy's dot: contracts the last axis of `a` with the second to last, or only, axis of `b`.
Array dot(const Array& a, const Array& b);

/// How a window treats the edges.
struct Padding {
  /// No padding.
  static Padding valid() { return {}; }
  /// Enough for ceil(extent / stride) outputs, with the odd element after.
  static Padding same() { return {.keep_size = true}; }
  /// (before, after) for each spatial axis.
  static Padding of(std::vector<std::pair<std::int64_t, std::int64_t>> widths) {
    return {.widths = std::move(widths)};
  }

  bool keep_size = false;
  std::vector<std::pair<std::int64_t, std::int64_t>> widths{};
};

/// `stride` and `dilation` take one value for all spatial axes, or one for each.
struct ConvOptions {
  Shape stride{1};
  Padding padding{};
  Shape dilation{1};
  std::int64_t groups = 1;
};

/// Cross-correlates x [batch, width, in] with `kernel` [width, in / groups, out].
Array conv1d(const Array& x, const Array& kernel, const ConvOptions& options = {});
/// Cross-correlates x [batch, height, width, in] with `kernel` [height, width, in / groups, out].
Array conv2d(const Array& x, const Array& kernel, const ConvOptions& options = {});

struct PoolOptions {
  Shape window{2};
  /// The window when empty.
  Shape stride{};
  Padding padding{};
};

/// Pools x [batch, width, channels] or [batch, height, width, channels]. The first maximum of a window
/// gets its gradient.
Array max_pool(const Array& x, const PoolOptions& options = {});
/// Padding does not count toward the mean.
Array avg_pool(const Array& x, const PoolOptions& options = {});

/// Normalises over the last axis; `scale` and `bias` are vectors of that extent.
Array layer_norm(const Array& x, const Array& scale, const Array& bias, double epsilon = 1e-5);
Array rms_norm(const Array& x, const Array& scale, double epsilon = 1e-6);

/// The loss of each integer label [...] under logits [..., classes]. A label out of range throws.
Array softmax_cross_entropy(const Array& logits, const Array& labels);

struct AttentionOptions {
  /// Each query sees the keys up to its own position. With more keys than queries, the ends are aligned.
  bool causal = false;
  /// 1 / sqrt(depth) when left out.
  std::optional<double> scale{};
  /// Booleans that broadcast to [batch, heads, queries, keys]; false hides a key. With a mask, all the
  /// scores are held in memory at once.
  Array mask{};
};

/// Scaled dot-product attention of query [batch, queries, heads, depth] over key and value
/// [batch, keys, heads, depth].
Array attention(const Array& query, const Array& key, const Array& value,
                const AttentionOptions& options = {});

}  // namespace shoal
