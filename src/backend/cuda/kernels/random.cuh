// Threefry-2x32 with 20 rounds.

struct Pair {
  u32 first, second;
};

template <int... kRotations>
void mix(Pair& x) {
  ((x.first += x.second, x.second = (x.second << kRotations | x.second >> (32 - kRotations)) ^ x.first), ...);
}

inline Pair encrypt(Pair key, Pair counter) {
  const u32 schedule[] = {key.first, key.second, key.first ^ key.second ^ 0x1BD11BDAU};
  Pair x{counter.first + key.first, counter.second + key.second};
#pragma unroll
  for (u32 group = 1; group <= 5; ++group) {
    group % 2 == 1 ? mix<13, 15, 26, 6>(x) : mix<17, 29, 16, 24>(x);
    x = {x.first + schedule[group % 3], x.second + schedule[(group + 1) % 3] + group};
  }
  return x;
}

struct Threefry {
  const Pair *keys, *counters;
  Pair* out;
  i64 size;

  void operator()() const {
    if (const i64 i = thread_index(); i < size) out[i] = encrypt(keys[i], counters[i]);
  }
};

struct RandomBits {
  const Pair* keys;
  u32* out;
  i64 size, count;

  void operator()() const {
    const i64 i = thread_index();
    if (i >= size) return;
    const Pair bits = encrypt(keys[i / count], {u32(i % count >> 32), u32(i % count)});
    out[i] = bits.first ^ bits.second;
  }
};
