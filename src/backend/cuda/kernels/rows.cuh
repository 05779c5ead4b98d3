// Norms and the loss, in f32. A warp takes a row, so it needs no shared memory and no barrier.

/// How a row is normalised. RMS norm does not centre it.
struct Moments {
  f32 mean, factor;

  f32 unit(f32 x) const { return (x - mean) * factor; }
};

template <bool kCentred>
Moments moments_of(const f32* x, i64 width, f64 epsilon) {
  const f32 mean = kCentred ? fold<Sum>(width, [&](i64 i) { return x[i]; }) / f32(width) : 0;
  const f32 squares = fold<Sum>(width, [&](i64 i) { return (x[i] - mean) * (x[i] - mean); });
  return {mean, 1 / sqrt(squares / f32(width) + f32(epsilon))};
}

template <bool kCentred>
struct Norm {
  const f32 *x, *scale, *bias;
  f32* out;
  i64 rows, width;
  f64 epsilon;

  void operator()() const {
    if (warp_index() >= rows) return;
    const i64 row = warp_index() * width;
    const Moments moments = moments_of<kCentred>(x + row, width, epsilon);
    for (i64 i = lane(); i < width; i += kLanes) {
      const f32 scaled = moments.unit(x[row + i]) * scale[i];
      out[row + i] = kCentred ? scaled + bias[i] : scaled;
    }
  }
};

/// The gradient of the input. It leaves the moments for `NormParameterGradient`.
template <bool kCentred>
struct NormInputGradient {
  const f32 *x, *scale, *g;
  f32* out;
  Moments* saved;
  i64 rows, width;
  f64 epsilon;

  void operator()() const {
    if (warp_index() >= rows) return;
    const i64 row = warp_index() * width;
    const Moments moments = moments_of<kCentred>(x + row, width, epsilon);
    const auto by_unit = [&](i64 i) { return g[row + i] * scale[i]; };
    const f32 shift = kCentred ? fold<Sum>(width, by_unit) / f32(width) : 0;
    const f32 tilt =
        fold<Sum>(width, [&](i64 i) { return by_unit(i) * moments.unit(x[row + i]); }) / f32(width);
    for (i64 i = lane(); i < width; i += kLanes)
      out[row + i] = moments.factor * (by_unit(i) - shift - moments.unit(x[row + i]) * tilt);
    if (lane() == 0) saved[warp_index()] = moments;
  }
};

/// The sums over each `span` rows for the scale and for the bias, both [spans, width].
struct NormParameterGradient {
  const f32 *x, *g;
  const Moments* saved;
  f32 *by_scale, *by_bias;
  i64 results, rows, width, span;

  void operator()() const {
    const i64 result = thread_index();
    if (result >= results) return;
    const i64 first = result / width * span;
    f32 scale = 0, bias = 0;
#pragma unroll 4
    for (i64 row = first; row < least(first + span, rows); ++row) {
      const i64 at = row * width + result % width;
      scale += g[at] * saved[row].unit(x[at]);
      bias += g[at];
    }
    by_scale[result] = scale;
    by_bias[result] = bias;
  }
};

/// The largest logit, and the sum of the odds relative to it. One pass gives both, since a row of a language
/// model is too long to stay in the caches.
struct Odds {
  f32 largest, total;

  Odds(const f32* logits, i64 classes) {
    // Finite, so that logits of minus infinity add nothing.
    f32 own_largest = -3.402823466e38F, own_total = 0;
#pragma unroll 4
    for (i64 i = lane(); i < classes; i += kLanes) {
      const f32 logit = logits[i];
      if (logit > own_largest) {
        own_total *= exp(own_largest - logit);
        own_largest = logit;
      }
      own_total += exp(logit - own_largest);
    }
    largest = across_warp<Maximum>(own_largest);
    total = across_warp<Sum>(own_total * exp(own_largest - largest));
  }
};

inline f32 not_a_number() { return bit_cast<f32>(0x7FC00000U); }

struct CrossEntropy {
  const f32* logits;
  const i32* labels;
  f32* out;
  i64 rows, classes;

  void operator()() const {
    const i64 row = warp_index();
    if (row >= rows) return;
    const f32* const own = logits + row * classes;
    const Odds odds(own, classes);
    const i32 label = labels[row];
    if (lane() == 0)
      out[row] =
          label >= 0 && label < classes ? log(odds.total) - (own[label] - odds.largest) : not_a_number();
  }
};

/// `out` may be `logits`: a lane writes only what it alone has read.
struct CrossEntropyGradient {
  const f32* logits;
  const i32* labels;
  const f32* g;
  f32* out;
  i64 rows, classes;

  void operator()() const {
    const i64 row = warp_index();
    if (row >= rows) return;
    const f32* const own = logits + row * classes;
    const Odds odds(own, classes);
    const i32 label = labels[row];
    const f32 weight = label >= 0 && label < classes ? g[row] / odds.total : not_a_number();
#pragma unroll 4
    for (i64 i = lane(); i < classes; i += kLanes)
      out[row * classes + i] = (exp(own[i] - odds.largest) - (i == label ? odds.total : 0)) * weight;
  }
};
