#pragma once

// Layers and losses. A layer is a plain tree of arrays and static settings, so a struct of layers with a
// SHOAL_FIELDS line is a model. The first axis of an input counts examples and the last one features.

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <utility>

#include "shoal/array.h"
#include "shoal/linalg.h"
#include "shoal/tree.h"

namespace shoal::nn {

/// A loss as sums and a count, so that the losses of shards, devices and batches add up exactly.
struct Loss {
  /// Floating-point scalars.
  Array sum, count;
  /// Further sums over the same count, such as "accuracy".
  NamedArrays metrics{};
  SHOAL_FIELDS(sum, count, metrics)

  /// sum / count, and 0 when nothing was counted.
  [[nodiscard]] Array mean() const;
};

// A mask covers the leading axes of the labels or targets. It holds booleans, or weights that are not
// negative. Where it is false or 0, a label or target may be anything, even NaN.

/// Of logits [..., classes] against integer labels [...]. Has the metric "accuracy".
Loss cross_entropy(const Array& logits, const Array& labels, const Array& mask = {});
/// Of two arrays of one shape. Every element counts.
Loss squared_error(const Array& prediction, const Array& target, const Array& mask = {});
/// Of logits against probabilities of the same shape. Has the metric "accuracy".
Loss binary_cross_entropy(const Array& logits, const Array& targets, const Array& mask = {});

/// What one forward pass needs besides weights and inputs.
class Pass {
 public:
  static Pass evaluation();
  /// `example_keys` is u32 [examples, 2].
  static Pass training(Array example_keys);

  [[nodiscard]] bool is_training() const { return keys_.defined(); }

  /// One new key per example, different on every call. Throws in an evaluation pass.
  Array next_keys();

  /// Asks the model to put each of its blocks under `remat`.
  bool remat = false;
  /// How many stages of a pipeline share the layers. A recurrent model can then go through time in chunks.
  int stages = 1;

 private:
  explicit Pass(Array keys) : keys_(std::move(keys)) {}

  Array keys_;
  std::uint32_t draws_ = 0;
};

/// `random::fold_in(key, position)` for each of the integers `positions`. With a key per step and positions
/// in the global batch, an example gets the same random numbers on whichever device it lands.
Array example_keys(const Array& key, const Array& positions);

/// Draws first weights. The last axis of `shape` counts outputs, and the others multiply to the fan-in.
using Initializer = std::function<Array(const Array& key, const Shape& shape)>;

Initializer normal(double deviation);
/// Normal with variance 1 / fan-in, which keeps the scale of a signal.
Initializer lecun_normal();
/// Normal with variance 2 / fan-in, which keeps it through a ReLU.
Initializer he_normal();

struct WeightOptions {
  Initializer initializer = lecun_normal();
  /// A bias starts at zero.
  bool bias = true;
};

/// An adapter of LoRA, which acts as if `scale * a * b` were added to a weight. See shoal/lora.h.
struct LowRank {
  /// [inputs, rank] and [rank, outputs].
  Array a, b;
  double scale = 1;
  SHOAL_FIELDS(a, b, scale)
};

/// [..., inputs] to [..., outputs].
struct Dense {
  /// [inputs, outputs] and [outputs].
  Array weight, bias;
  std::optional<LowRank> lora{};
  SHOAL_FIELDS(weight, bias, lora)

  static Dense init(const Array& key, std::int64_t inputs, std::int64_t outputs,
                    const WeightOptions& weights = {});
  Array operator()(const Array& x) const;
};

/// A convolution of [batch, width, inputs] or [batch, height, width, inputs].
struct Conv {
  /// [window..., inputs / groups, outputs] and [outputs].
  Array weight, bias;
  ConvOptions options{};
  SHOAL_FIELDS(weight, bias, options.stride, options.padding.keep_size, options.padding.widths,
               options.dilation, options.groups, options.input_dilation)

  /// `window` has one extent for a 1-D convolution and two for a 2-D one.
  static Conv init(const Array& key, std::int64_t inputs, std::int64_t outputs, const Shape& window,
                   const ConvOptions& options = {}, const WeightOptions& weights = {});
  Array operator()(const Array& x) const;
};

struct MaxPool {
  PoolOptions options{};
  SHOAL_FIELDS(options.window, options.stride, options.padding.keep_size, options.padding.widths)

  Array operator()(const Array& x) const { return max_pool(x, options); }
};

struct AvgPool {
  PoolOptions options{};
  SHOAL_FIELDS(options.window, options.stride, options.padding.keep_size, options.padding.widths)

  Array operator()(const Array& x) const { return avg_pool(x, options); }
};

/// Integers [...] to vectors [..., width]. It indexes as `take` does: an id past the table gives NaN.
struct Embedding {
  /// [count, width].
  Array table;
  SHOAL_FIELDS(table)

  static Embedding init(const Array& key, std::int64_t count, std::int64_t width,
                        const Initializer& initializer = normal(1));
  Array operator()(const Array& ids) const;
  /// The product of x [..., width] with every vector, [..., count]: an output layer tied to the table.
  [[nodiscard]] Array attend(const Array& x) const;
};

/// In a training pass, zeroes each element with probability `rate` and scales the others to keep the mean.
struct Dropout {
  double rate = 0;
  SHOAL_FIELDS(rate)

  Array operator()(const Array& x, Pass& pass) const;
};

struct LayerNorm {
  Array scale, bias;
  double epsilon = 1e-5;
  SHOAL_FIELDS(scale, bias, epsilon)

  static LayerNorm init(std::int64_t features, double epsilon = 1e-5);
  Array operator()(const Array& x) const { return layer_norm(x, scale, bias, epsilon); }
};

struct RmsNorm {
  Array scale;
  double epsilon = 1e-6;
  SHOAL_FIELDS(scale, epsilon)

  static RmsNorm init(std::int64_t features, double epsilon = 1e-6);
  Array operator()(const Array& x) const { return rms_norm(x, scale, epsilon); }
};

struct BatchNormOptions {
  /// The share of the running statistics that a training pass keeps.
  double momentum = 0.9;
  double epsilon = 1e-5;
  /// If set, the statistics cover all instances of this pmap or vmap axis, weighted by their counts.
  std::string axis_name{};
  SHOAL_FIELDS(momentum, epsilon, axis_name)
};

/// Normalises each feature over all the other axes.
struct BatchNorm {
  Array scale, bias;
  /// State, not parameters: a training pass assigns them.
  Array running_mean, running_variance;
  BatchNormOptions options{};
  SHOAL_FIELDS(scale, bias, running_mean, running_variance, options)

  static BatchNorm init(std::int64_t features, BatchNormOptions options = {});

  /// A training pass uses the statistics of `x` and moves the running ones toward them. `mask` covers the
  /// leading axes of `x`; where it is false or 0, `x` may be anything, and is read as zeros.
  Array operator()(const Array& x, const Pass& pass, const Array& mask = {});
  /// With the running statistics, as in an evaluation pass.
  [[nodiscard]] Array evaluate(const Array& x) const;
};

/// What attention remembers of earlier positions while a model generates text.
struct KeyValueCache {
  /// [batch, capacity, key heads, depth], with zeros where nothing has been added.
  Array keys, values;
  SHOAL_FIELDS(keys, values)

  static KeyValueCache empty(const Shape& shape, DType dtype = DType::f32);
  /// Adds `key` and `value` at the integer `positions` [batch, time], and gives causal attention over all
  /// that it then holds. Each position may be added once, and -1 marks padding. With a positive `window`, a
  /// query sees only that many keys, its own among them.
  Array attend(const Array& query, const Array& key, const Array& value, const Array& positions,
               std::int64_t window = 0);
};

/// Self-attention over [batch, time, width].
struct MultiHeadAttention {
  /// Its outputs are the queries, the keys and the values, in this order.
  Dense qkv;
  Dense output;
  std::int64_t heads = 1;
  SHOAL_FIELDS(qkv, output, heads)

  static MultiHeadAttention init(const Array& key, std::int64_t width, std::int64_t heads,
                                 const WeightOptions& weights = {});
  Array operator()(const Array& x, const AttentionOptions& options = {}) const;

  [[nodiscard]] KeyValueCache empty_cache(std::int64_t batch, std::int64_t capacity) const;
  /// See `KeyValueCache::attend`.
  [[nodiscard]] Array extend(const Array& x, const Array& positions, KeyValueCache& cache) const;
};

/// [batch, time, inputs] to [batch, time, width].
struct Lstm {
  struct State {
    /// [batch, width].
    Array hidden, cell;
    SHOAL_FIELDS(hidden, cell)
  };

  /// Both give 4 * width values: the input gate, the forget gate, the candidate and the output gate.
  Dense input, recurrent;
  SHOAL_FIELDS(input, recurrent)

  /// The forget gate's bias starts at 1, so that gradients reach far back from the first step on.
  static Lstm init(const Array& key, std::int64_t inputs, std::int64_t width);

  /// Starts from `zero_state`.
  Array operator()(const Array& x) const;
  /// Gives the last state and the outputs.
  std::pair<State, Array> operator()(const Array& x, const State& initial) const;
  [[nodiscard]] State zero_state(std::int64_t batch) const;
};

}  // namespace shoal::nn
