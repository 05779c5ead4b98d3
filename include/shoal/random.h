#pragma once

// Threefry keys. For the same key these give the numbers that jax.random gives.

#include <cstdint>

#include "shoal/array.h"

namespace shoal::random {

/// A key is a u32 array of shape [2]. All 64 bits of the seed count.
Array key(std::uint64_t seed);
/// `count` independent keys, as [count, 2].
Array split(const Array& key, std::int64_t count = 2);
/// A key that depends on `key` and on the low 32 bits of the integer scalar `data`.
Array fold_in(const Array& key, const Array& data);

/// The bare block function on u32 pairs [..., 2]; the leading axes broadcast.
Array threefry_2x32(const Array& key, const Array& counter);

Array bits(const Array& key, const Shape& shape = {});
/// f32 in [minval, maxval).
Array uniform(const Array& key, const Shape& shape = {}, double minval = 0, double maxval = 1);
Array normal(const Array& key, const Shape& shape = {});
Array bernoulli(const Array& key, const Array& probability, const Shape& shape = {});
/// i32 in [minval, maxval).
Array randint(const Array& key, const Shape& shape, std::int32_t minval, std::int32_t maxval);
/// 0, ..., count - 1 in random order.
Array permutation(const Array& key, std::int64_t count);
/// An index drawn from softmax(logits) along the last axis.
Array categorical(const Array& key, const Array& logits);

}  // namespace shoal::random
