/// What cuBLASLt lacks: products of integers, and those over an empty axis. `bias` may be null.
template <class Operand, class Result>
struct PlainProduct {
  const Operand *a, *b;
  const Result* bias;
  Result* out;
  i64 size, rows, columns, depth;
  /// Along the batch, the rows and the columns.
  i64 a_steps[3], b_steps[3];

  void operator()() const {
    const i64 i = thread_index();
    if (i >= size) return;
    const i64 batch = i / columns / rows, row = i / columns % rows, column = i % columns;
    decltype(widen(*a)) total = 0;
    for (i64 k = 0; k < depth; ++k) {
      total = Sum()(total, Product()(widen(a[batch * a_steps[0] + row * a_steps[1] + k * a_steps[2]]),
                                     widen(b[batch * b_steps[0] + k * b_steps[1] + column * b_steps[2]])));
    }
    narrow(bias != nullptr ? Sum()(total, widen(bias[column])) : total, out[i]);
  }
};
