// Kernels that put arrays together without arithmetic.

/// Copies between two views of one shape.
template <class Bits, class Source, class Target>
struct Copy {
  const Bits* from;
  Bits* to;
  i64 size;
  Source source;
  Target target;

  void operator()() const {
    if (const i64 i = thread_index(); i < size) to[target(i)] = from[source(i)];
  }
};

template <class Bits>
struct Fill {
  Bits* out;
  i64 size;
  u64 value;

  void operator()() const {
    if (const i64 i = thread_index(); i < size) out[i] = Bits(value);
  }
};

template <class T>
struct Iota {
  T* out;
  i64 size;

  void operator()() const {
    if (const i64 i = thread_index(); i < size) out[i] = T(i);
  }
};
