// Cross-entropy, and the check of its labels.

/// One block copies the labels to i32. It leaves the first that is no class in `fault`, unless an earlier
/// kernel has left one there. See `Queue::LabelFault`.
template <class T>
struct CheckLabels {
  const T* labels;
  i32* out;
  i64* fault;
  i64 size, classes;

  void operator()() const {
    i64 first = size;
    for (i64 i = threadIdx.x; i < size; i += blockDim.x) {
      const i64 label = labels[i];
      const bool is_class = label >= 0 && label < classes;
      out[i] = is_class ? i32(label) : -1;
      if (!is_class) first = least(first, i);
    }
    __shared__ i64 of_warp[kLanes];
    first = across_warp<Minimum>(first);
    if (lane() == 0) of_warp[threadIdx.x / kLanes] = first;
    __syncthreads();
    if (threadIdx.x != 0) return;
    for (u32 warp = 1; warp < blockDim.x / kLanes; ++warp) first = least(first, of_warp[warp]);
    if (first == size || fault[0] != 0) return;
    fault[0] = classes;
    fault[1] = labels[first];
    fault[2] = first;
  }
};

struct TakeLabelFault {
  i64* fault;
  i64* out;

  void operator()() const {
    if (thread_index() != 0) return;
    for (int i = 0; i < 3; ++i) out[i] = fault[i];
    fault[0] = 0;
  }
};

/// A group of threads takes a row of `width`, of which the first `classes` count. `losses` may be null, and
/// so may `g` and `gradient`. The gradient may lie over the logits: a thread writes only what it alone reads.
template <class T, int kGroup>
struct CrossEntropy {
  static constexpr int kPack = 16 / sizeof(T);

  const T* logits;
  const i32* labels;
  const f32* g;
  f32* losses;
  T* gradient;
  i64 rows, width, classes;

  /// The hardware's own exponential is far closer than 16 bits can tell, and takes a fifth of the
  /// instructions. With the exact one, a pass over such logits would be bound by arithmetic.
  static f32 odds_of(f32 difference) { return sizeof(T) == 2 ? __expf(difference) : exp(difference); }

  /// Minus infinity past the classes.
  Pack<f32, kPack> load(const T* row, i64 first, bool aligned) const {
    const int count = count_before<kPack>(first, classes);
    Pack<f32, kPack> wide;
    if (aligned && count == kPack) {
      const Pack<T, kPack> pack = load_whole<kPack>(row + first);
#pragma unroll
      for (int k = 0; k < kPack; ++k) wide.at[k] = widen(pack.at[k]);
    } else {
#pragma unroll
      for (int k = 0; k < kPack; ++k) wide.at[k] = k < count ? widen(row[first + k]) : Number<f32>::lowest();
    }
    return wide;
  }

  void operator()() const {
    const i64 row = thread_index() / kGroup, start = threadIdx.x % kGroup * kPack;
    const i64 end = row < rows ? width : 0;
    const T* const own = logits + row * width;
    const bool aligned = are_aligned(logits, gradient) && width % kPack == 0;

    // One pass gives the largest logit and the odds relative to it. It starts finite, so that logits of minus
    // infinity add nothing.
    f32 own_largest = -3.402823466e38F, own_total = 0;
    for (i64 first = start; first < end; first += kGroup * kPack) {
      const Pack<f32, kPack> pack = load(own, first, aligned);
      const f32 before = own_largest;
#pragma unroll
      for (int k = 0; k < kPack; ++k) own_largest = fmax(own_largest, pack.at[k]);
      own_total *= odds_of(before - own_largest);
#pragma unroll
      for (int k = 0; k < kPack; ++k) own_total += odds_of(pack.at[k] - own_largest);
    }
    const f32 largest = across_group<Maximum, kGroup>(own_largest);
    const f32 total = across_group<Sum, kGroup>(own_total * odds_of(own_largest - largest));
    if (row >= rows) return;

    const i32 label = labels[row];
    const bool is_class = label >= 0 && label < classes;
    const f32 not_a_number = bit_cast<f32>(0x7FC00000U);
    if (losses != nullptr && start == (is_class ? label / kPack % kGroup * kPack : 0))
      losses[row] = is_class ? log(total) - (widen(own[label]) - largest) : not_a_number;
    if (gradient == nullptr) return;

    // Backwards, since the end of the row is the likeliest to be in the cache still.
    const f32 weight = is_class ? g[row] / total : not_a_number;
    const i64 turns = (width + kGroup * kPack - 1) / (kGroup * kPack);
    for (i64 first = start + (turns - 1) * kGroup * kPack; first >= 0; first -= kGroup * kPack) {
      const int count = count_before<kPack>(first, width), of_classes = count_before<kPack>(first, classes);
      const int of_label = int(least<i64>(label - first, kPack));
      const Pack<f32, kPack> pack = load(own, first, aligned);
      Pack<T, kPack> out;
#pragma unroll
      for (int k = 0; k < kPack; ++k) {
        const f32 slope = (odds_of(pack.at[k] - largest) - (k == of_label ? total : 0)) * weight;
        narrow(k < of_classes ? slope : 0.0F, out.at[k]);
      }
      aligned&& count == kPack ? store_whole(gradient + row * width + first, out)
                               : store_some(gradient + row * width, Dense(), first, count, out);
    }
  }
};
