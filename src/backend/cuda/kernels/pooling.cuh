// Pooling over [batch, height, width, channels], in f32. A thread makes one element of the result, so the
// gradients gather from the windows that cover a pixel, and need no atomics.

struct Range {
  i32 begin, end;
};

struct WindowAxis {
  i64 input, output, taps, stride, padding;

  /// The pixels under the window at `position`.
  Range pixels(i32 position) const {
    const i64 start = position * stride - padding;
    return {i32(start < 0 ? 0 : start), i32(least(start + taps, input))};
  }

  /// The positions whose windows cover `pixel`.
  Range positions(i32 pixel) const {
    const u32 padded = u32(pixel + padding);
    return {padded < taps ? 0 : i32((padded - u32(taps)) / u32(stride) + 1),
            i32(least<i64>(padded / u32(stride) + 1, output))};
  }
};

/// An element of an array of images.
struct Place {
  i64 image;
  i32 y, x, channel;

  template <class Index>
  static Place split(Index element, u32 height, u32 width, u32 channels) {
    const Index pixel = element / channels, row = pixel / width;
    return {i64(row / height), i32(row % height), i32(pixel % width), i32(element % channels)};
  }

  /// The calling thread's.
  static Place own(u32 height, u32 width, u32 channels) {
    const i64 element = thread_index();
    return element >> 32 == 0 ? split(u32(element), height, width, channels)
                              : split(element, height, width, channels);
  }
};

struct Window {
  i64 channels;
  WindowAxis y, x;

  i64 input_at(const Place& place, i32 row, i32 column) const {
    return ((place.image * y.input + row) * x.input + column) * channels + place.channel;
  }
  i64 output_at(const Place& place, i32 row, i32 column) const {
    return ((place.image * y.output + row) * x.output + column) * channels + place.channel;
  }
};

template <class Visit>
void for_each(Range rows, Range columns, const Visit& visit) {
  for (i32 row = rows.begin; row < rows.end; ++row) {
    for (i32 column = columns.begin; column < columns.end; ++column) visit(row, column);
  }
}

template <class Combine>
struct Pool {
  const f32* x;
  f32* out;
  i64 size;
  Window window;

  void operator()() const {
    if (thread_index() >= size) return;
    const Place place = Place::own(window.y.output, window.x.output, window.channels);
    f32 total = Combine::template identity<f32>();
    for_each(window.y.pixels(place.y), window.x.pixels(place.x),
             [&](i32 row, i32 column) { total = Combine()(total, x[window.input_at(place, row, column)]); });
    out[thread_index()] = total;
  }
};

/// The sum of the cotangents `g` of the windows that cover the calling thread's pixel and that `chooses`.
template <class Chooses>
f32 gather_cotangents(const Window& window, const f32* g, const Chooses& chooses) {
  const Place place = Place::own(window.y.input, window.x.input, window.channels);
  f32 total = 0;
  for_each(window.y.positions(place.y), window.x.positions(place.x), [&](i32 down, i32 across) {
    if (chooses(place, down, across)) total += g[window.output_at(place, down, across)];
  });
  return total;
}

struct SumPoolGradient {
  const f32* g;
  f32* out;
  i64 size;
  Window window;

  void operator()() const {
    if (thread_index() < size)
      out[thread_index()] = gather_cotangents(window, g, [](const Place&, i32, i32) { return true; });
  }
};

/// A window's cotangent goes to the first pixel that holds its maximum `y`.
struct MaxPoolGradient {
  const f32 *x, *y, *g;
  f32* out;
  i64 size;
  Window window;

  void operator()() const {
    if (thread_index() >= size) return;
    out[thread_index()] = gather_cotangents(window, g, [&](const Place& place, i32 down, i32 across) {
      const f32 maximum = y[window.output_at(place, down, across)];
      i64 chosen = -1;
      for_each(window.y.pixels(down), window.x.pixels(across), [&](i32 row, i32 column) {
        const i64 at = window.input_at(place, row, column);
        if (chosen < 0 && (x[at] == maximum || is_nan(x[at]))) chosen = at;
      });
      return chosen == thread_index();
    });
  }
};

/// The maxima of `relu(x + bias)`, and the pixel of its image that each positive one first came from, or -1.
struct ChooseMaxima {
  const f32 *x, *bias;
  f32* maxima;
  i32* choices;
  i64 size;
  Window window;

  void operator()() const {
    if (thread_index() >= size) return;
    const Place place = Place::own(window.y.output, window.x.output, window.channels);
    f32 maximum = 0;
    i32 chosen = -1;
    for_each(window.y.pixels(place.y), window.x.pixels(place.x), [&](i32 row, i32 column) {
      const f32 value = x[window.input_at(place, row, column)] + bias[place.channel];
      if (chosen >= 0 && (value <= maximum || is_nan(maximum))) return;
      maximum = value;
      chosen = row * i32(window.x.input) + column;
    });
    maxima[thread_index()] = maximum <= 0 ? 0 : maximum;
    choices[thread_index()] = maximum > 0 ? chosen : -1;
  }
};

struct Unpool {
  const f32* g;
  const i32* choices;
  f32* out;
  i64 size;
  Window window;

  void operator()() const {
    if (thread_index() >= size) return;
    out[thread_index()] = gather_cotangents(window, g, [&](const Place& place, i32 down, i32 across) {
      return choices[window.output_at(place, down, across)] == place.y * i32(window.x.input) + place.x;
    });
  }
};
