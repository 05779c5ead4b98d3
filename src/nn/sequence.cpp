// Layers over [batch, time, features].

#include <utility>

#include "base/fail.h"
#include "nn/checks.h"
#include "nn/mask.h"
#include "shoal/control_flow.h"
#include "shoal/manipulation.h"
#include "shoal/math.h"
#include "shoal/nn.h"
#include "shoal/random.h"

namespace shoal::nn {
namespace {

/// Each is [batch, time, heads, depth].
Arrays queries_keys_values(const MultiHeadAttention& layer, const Array& x) {
  check_sequences("MultiHeadAttention", x);
  const std::int64_t depth = layer.output.weight.shape(0) / layer.heads;
  // Reshaping before the split leaves all three as views of one buffer.
  return split(reshape(layer.qkv(x), {x.shape(0), x.shape(1), 3 * layer.heads, depth}), 3, 2);
}

Array merge_heads(const MultiHeadAttention& layer, const Array& x) {
  return layer.output(reshape(x, {x.shape(0), x.shape(1), layer.output.weight.shape(0)}));
}

}  // namespace

MultiHeadAttention MultiHeadAttention::init(const Array& key, std::int64_t width, std::int64_t heads,
                                            const WeightOptions& weights) {
  check_size("MultiHeadAttention", "width", width);
  check_size("MultiHeadAttention", "heads", heads);
  if (width % heads != 0) {
    detail::fail("MultiHeadAttention: a width of {} does not split into {} heads. Choose a divisor of it.",
                 width, heads);
  }
  const Array keys = random::split(key);
  return {.qkv = Dense::init(keys[0], width, 3 * width, weights),
          .output = Dense::init(keys[1], width, width, weights),
          .heads = heads};
}

Array MultiHeadAttention::operator()(const Array& x, const AttentionOptions& options) const {
  const Arrays parts = queries_keys_values(*this, x);
  return merge_heads(*this, attention(parts[0], parts[1], parts[2], options));
}

KeyValueCache MultiHeadAttention::empty_cache(std::int64_t batch, std::int64_t capacity) const {
  return KeyValueCache::empty({batch, capacity, heads, output.weight.shape(0) / heads},
                              sum_dtype(output.weight.dtype()));
}

Array MultiHeadAttention::extend(const Array& x, const Array& positions, KeyValueCache& cache) const {
  const Arrays parts = queries_keys_values(*this, x);
  return merge_heads(*this, cache.attend(parts[0], parts[1], parts[2], positions));
}

KeyValueCache KeyValueCache::empty(const Shape& shape, DType dtype) {
  return {zeros(shape, dtype), zeros(shape, dtype)};
}

Array KeyValueCache::attend(const Array& query, const Array& key, const Array& value, const Array& positions,
                            std::int64_t window) {
  const std::int64_t capacity = keys.shape(1);
  // Adding to zeros touches only the new rows of a donated cache, and drops those out of range.
  const Arrays places{where(positions < 0, capacity, positions)};
  keys = scatter(keys, places, astype(key, keys.dtype()), ScatterOp::add, /*batch_axes=*/1);
  values = scatter(values, places, astype(value, values.dtype()), ScatterOp::add, /*batch_axes=*/1);
  const Array distance = reshape(positions, {positions.shape(0), 1, -1, 1}) - arange(capacity);
  const Array visible = window > 0 ? (distance >= 0) & (distance < window) : distance >= 0;
  return astype(attention(astype(query, keys.dtype()), keys, values, {.mask = visible}), query.dtype());
}

Lstm Lstm::init(const Array& key, std::int64_t inputs, std::int64_t width) {
  check_size("Lstm", "inputs", inputs);
  check_size("Lstm", "width", width);
  const Array keys = random::split(key);
  Lstm layer{.input = Dense::init(keys[0], inputs, 4 * width),
             .recurrent = Dense::init(keys[1], width, 4 * width, {.bias = false})};
  layer.input.bias = concatenate({zeros({width}), ones({width}), zeros({2 * width})});
  return layer;
}

Lstm::State Lstm::zero_state(std::int64_t batch) const {
  const Shape shape{batch, recurrent.weight.shape(0)};
  return {.hidden = zeros(shape, recurrent.weight.dtype()), .cell = zeros(shape, recurrent.weight.dtype())};
}

Array Lstm::operator()(const Array& x) const {
  check_sequences("Lstm", x);
  return (*this)(x, zero_state(x.shape(0))).second;
}

std::pair<Lstm::State, Array> Lstm::operator()(const Array& x, const State& initial) const {
  check_sequences("Lstm", x);
  const Shape expected{x.shape(0), recurrent.weight.shape(0)};
  if (initial.hidden.shape() != expected || initial.cell.shape() != expected) {
    detail::fail("Lstm: the state has shapes {} and {}, but this input needs {}. Start from zero_state({}).",
                 to_string(initial.hidden.shape()), to_string(initial.cell.shape()), to_string(expected),
                 x.shape(0));
  }
  const auto step = [this](const State& state, const Array& projected) {
    const Arrays gates = split(projected + recurrent(state.hidden), 4, -1);
    const Array cell = sigmoid(gates[1]) * state.cell + sigmoid(gates[0]) * tanh(gates[2]);
    const Array hidden = sigmoid(gates[3]) * tanh(cell);
    return std::pair{State{.hidden = hidden, .cell = cell}, hidden};
  };
  // The inputs of all steps are projected in one large product, outside the loop.
  auto [last, outputs] = scan(step, initial, input(swapaxes(x, 0, 1)));
  return {std::move(last), swapaxes(outputs, 0, 1)};
}

}  // namespace shoal::nn
