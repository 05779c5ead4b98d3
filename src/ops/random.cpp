#include "shoal/random.h"

#include <cmath>
#include <limits>
#include <numbers>

#include "ops/rules.h"

namespace shoal::random {

using namespace detail;

namespace {

bool holds_pairs(const Type& type) {
  return type.dtype == DType::u32 && type.rank() > 0 && type.shape.back() == 2;
}

// Keys [N, 2] and counters [N, 2].
const Op& kThreefry = define_op({
    .name = "threefry",
    .infer = [](const Attributes& /*attributes*/, const Types& inputs) { return Types{inputs.at(0)}; },
    .accepts =
        [](const Attributes& /*attributes*/, const Types& inputs) {
          return are_alike(inputs, 2, 2) && holds_pairs(inputs[0]) && inputs[0].matches(inputs[1]);
        },
    .batch = [](const Batching& call) { return batch_into_first_axis(call, 2); },
});

// For each key of [..., 2], the xor of the two words that the counters 0 to "count" give.
const Op& kRandomBits = define_op({
    .name = "random_bits",
    .infer =
        [](const Attributes& attributes, const Types& inputs) {
          Shape shape = inputs.at(0).shape;
          shape.back() = attributes.integer("count");
          return Types{with_shape(inputs[0], shape)};
        },
    .accepts = [](const Attributes& /*attributes*/,
                  const Types& inputs) { return inputs.size() == 1 && holds_pairs(inputs[0]); },
    .batch = batch_leading_axes,
});

Array checked_key(std::string_view caller, const Array& key) {
  if (!type_of(key).matches({DType::u32, {2}})) {
    fail(
        "random::{}: the key is {}, but has to be u32[2]. Make one with random::key, or take one row of "
        "random::split.",
        caller, to_string(type_of(key)));
  }
  return key;
}

/// The keys that the counters (0, word) give.
Array derive(const Array& key, const Array& words) {
  return threefry_2x32(key, stack({zeros_like(words), words}, -1));
}

}  // namespace

Array key(std::uint64_t seed) {
  return array({static_cast<std::uint32_t>(seed >> 32), static_cast<std::uint32_t>(seed)});
}

Array split(const Array& key, std::int64_t count) {
  return derive(checked_key("split", key), arange(count, DType::u32));
}

Array fold_in(const Array& key, const Array& data) {
  if (data.ndim() != 0 || !is_integer(data.dtype())) {
    fail("random::fold_in: the data is {}. Give an integer scalar, or vmap over several.",
         to_string(type_of(data)));
  }
  return derive(checked_key("fold_in", key), astype(data, DType::u32));
}

Array threefry_2x32(const Array& key, const Array& counter) {
  for (const Array& pairs : {key, counter}) {
    if (pairs.dtype() != DType::u32 || pairs.ndim() == 0 || pairs.shape(-1) != 2) {
      fail("random::threefry_2x32: an operand is {}. Give u32 pairs, [..., 2].", to_string(type_of(pairs)));
    }
  }
  const Shape shape = broadcast_shapes("random::threefry_2x32", key.shape(), counter.shape());
  const auto rows = [&](const Array& pairs) {
    return reshape(broadcast_to(pairs, shape), {element_count(shape) / 2, 2});
  };
  return reshape(call(kThreefry, {}, {rows(key), rows(counter)}), shape);
}

Array bits(const Array& key, const Shape& shape) {
  return reshape(call(kRandomBits, {{"count", element_count(shape)}}, {checked_key("bits", key)}), shape);
}

Array uniform(const Array& key, const Shape& shape, double minval, double maxval) {
  if (!(minval <= maxval))
    fail("random::uniform: the range [{}, {}) is reversed. Give minval first.", minval, maxval);
  // 23 random bits under the exponent of 1 give [1, 2).
  Array unit = bitcast(right_shift(bits(checked_key("uniform", key), shape), 9) | 0x3F800000, DType::f32) - 1;
  if (minval == 0 && maxval == 1) return unit;
  const auto low = static_cast<float>(minval);
  const float span = static_cast<float>(maxval) - low;
  // JAX's multiply-add is fused. In f64 the product is exact, so this rounds as that does.
  return maximum(astype(astype(unit, DType::f64) * span + low, DType::f32), low);
}

Array normal(const Array& key, const Shape& shape) {
  return std::numbers::sqrt2 *
         erf_inv(uniform(checked_key("normal", key), shape, std::nextafter(-1.0F, 0.0F), 1));
}

Array bernoulli(const Array& key, const Array& probability, const Shape& shape) {
  return uniform(checked_key("bernoulli", key),
                 broadcast_shapes("random::bernoulli", shape, probability.shape())) < probability;
}

Array randint(const Array& key, const Shape& shape, std::int32_t minval, std::int32_t maxval) {
  if (minval > maxval)
    fail("random::randint: the range [{}, {}) is reversed. Give minval first.", minval, maxval);
  // 64 random bits modulo the span, in u32 arithmetic that wraps where JAX's does.
  const std::uint32_t span =
      std::max(static_cast<std::uint32_t>(maxval) - static_cast<std::uint32_t>(minval), 1U);
  const std::uint32_t half_word = (1U << 16) % span;
  const Array keys = random::split(checked_key("randint", key));
  const Array offset =
      (bits(keys[0], shape) % span * (half_word * half_word % span) + bits(keys[1], shape) % span) % span;
  return astype(offset, DType::i32) + minval;
}

Array permutation(const Array& key, std::int64_t count) {
  Array order = arange(count);
  // Enough sorts by random words that two elements are unlikely to tie in all of them.
  const double needed = 3 * std::log(std::max(static_cast<double>(count), 1.0)) /
                        std::log(std::numeric_limits<std::uint32_t>::max());
  Array next = checked_key("permutation", key);
  for (int round = 0; round < needed; ++round) {
    const Array keys = random::split(next);
    order = take(order, argsort(bits(keys[1], {count})));
    next = keys[0];
  }
  return order;
}

Array categorical(const Array& key, const Array& logits) {
  const Array unit =
      uniform(checked_key("categorical", key), logits.shape(), std::numeric_limits<float>::min(), 1);
  return argmax(logits - log(-log(unit)));
}

}  // namespace shoal::random
