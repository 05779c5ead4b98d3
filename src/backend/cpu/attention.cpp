// Scaled dot-product attention, one head and one block of 32 queries at a time.
//
// Scores are held as [keys, queries], so each lane follows one query and the softmax needs no sum across
// lanes. Only one block's scores exist at a time: memory is linear in the context, and the gradient computes
// them again, and draws its dropout again. Keys before and after those that a block sees are skipped, whether
// a causal mask, a window or padding hides them. A query that sees no key yields zeros.
//
// Under mixed precision the products round their operands where that is faster. The softmax stays f32.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <utility>
#include <vector>

#include "backend/cpu/dispatch.h"
#include "backend/cpu/gemm.h"
#include "backend/cpu/ranges.h"
#include "backend/cpu/scratch.h"
#include "runtime/attention_spec.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/attention.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/attention_mask-inl.h"
#include "backend/cpu/lanes-inl.h"
#include "backend/cpu/vector_math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shoal::detail::cpu::HWY_NAMESPACE {
namespace {

constexpr std::int64_t kKeyBlock = 128;
constexpr std::int64_t kQueriesOfTask = 512;
constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

using PerQuery = std::array<float, kQueryBlock>;

/// The rows of one head.
template <class T>
struct Rows {
  T* data;
  std::int64_t stride;
  std::int64_t width;

  T* operator[](std::int64_t row) const { return data + row * stride; }
  [[nodiscard]] Rows from(std::int64_t row) const { return {(*this)[row], stride, width}; }
  operator Rows<const T>() const { return {data, stride, width}; }
};

/// Head number `head`, counted over all examples, of an array [batch, positions, heads, depth].
template <class T>
Rows<T> head_of(T* data, const Layout& layout, std::int64_t head) {
  const std::int64_t heads = layout.shape[2];
  return {data + head / heads * layout.strides[0] + head % heads * layout.strides[2], layout.strides[1],
          layout.shape[3]};
}

/// The same of an array [batch, heads, queries, keys] that may be broadcast, where an example has `heads`
/// heads.
template <class T>
Plane<T> plane_of(T* data, const Layout& layout, std::int64_t head, std::int64_t heads) {
  const auto stride = [&](std::size_t axis) { return layout.shape[axis] == 1 ? 0 : layout.strides[axis]; };
  return {data + head / heads * stride(0) + head % heads * stride(1), stride(2), stride(3)};
}

void copy_rows(Rows<const float> from, std::int64_t count, Rows<float> to) {
  constexpr std::int64_t kRowsAhead = 8;
  for (std::int64_t row = 0; row < count; ++row) {
    for (std::int64_t j = 0; row + kRowsAhead < count && j < from.width; j += kLineElements) {
      __builtin_prefetch(from[row + kRowsAhead] + j);
      __builtin_prefetch(to[row + kRowsAhead] + j);
    }
    copy_scaled(to[row], from[row], from.width, 1);
  }
}

/// Hands out the thread's scratch memory as dense matrices. A head's rows lie far apart and would crowd into
/// a few cache sets, so those that are read many times are copied here.
class Workspace {
 public:
  /// For `matrices` matrices with `elements` elements in all.
  Workspace(std::int64_t matrices, std::int64_t elements)
      : next_(
            reinterpret_cast<float*>(thread_scratch((elements + matrices * kLineElements) * sizeof(float)))) {
  }

  Rows<float> matrix(std::int64_t rows, std::int64_t width) {
    return {std::exchange(next_, next_ + round_up(rows * width, kLineElements)), width, width};
  }
  Rows<float> copy_of(Rows<const float> source, std::int64_t rows) {
    const Rows<float> copy = matrix(rows, source.width);
    copy_rows(source, rows, copy);
    return copy;
  }
  QueryBits* words(std::int64_t count) { return reinterpret_cast<QueryBits*>(matrix(count, 1).data); }

 private:
  float* next_;
};

/// Some queries against some keys.
struct Block {
  Range queries;
  Range keys;
  /// Null in f32.
  const Bf16Kernel* in_bf16;

  /// scores[key, query] = per_key[key] . per_query[query]
  void score(Rows<const float> per_key, Rows<const float> per_query, Rows<float> scores) const {
    gemm({.rows = keys.size(),
          .columns = queries.size(),
          .depth = per_key.width,
          .a = {per_key.data, per_key.stride, 1},
          .b = {per_query.data, 1, per_query.stride},
          .c = {scores.data, scores.stride},
          .in_bf16 = in_bf16});
  }

  /// result[query] = the sum over keys of weights[key, query] * per_key[key]
  void sum_over_keys(Rows<const float> weights, Rows<const float> per_key, Rows<float> result,
                     bool accumulate) const {
    gemm({.rows = queries.size(),
          .columns = per_key.width,
          .depth = keys.size(),
          .a = {weights.data, 1, weights.stride},
          .b = {per_key.data, per_key.stride},
          .c = {result.data, result.stride},
          .accumulate = accumulate,
          .in_bf16 = in_bf16});
  }

  /// result[key] += the sum over queries of weights[key, query] * per_query[query]
  void add_over_queries(Rows<const float> weights, Rows<const float> per_query, Rows<float> result) const {
    gemm({.rows = keys.size(),
          .columns = per_query.width,
          .depth = queries.size(),
          .a = {weights.data, weights.stride, 1},
          .b = {per_query.data, per_query.stride},
          .c = {result.data, result.stride},
          .accumulate = true,
          .in_bf16 = in_bf16});
  }
};

/// Walks over a block's keys, counted from its first, for one vector of queries at a time.
class VisibleKeys {
 public:
  VisibleKeys(const Block& block, const QueryBits* visible)
      : words_(visible + block.keys.begin),
        count_(block.keys.size()),
        all_(first_queries(block.queries.size())) {
    while (leading_ < count_ && words_[leading_] == all_) ++leading_;
  }

  /// For the vector from the block's `query` on, calls visit(key, hide) for the keys that any lane sees, and
  /// skip(key) for the others. hide(v, hidden) puts `hidden` in the lanes that do not see the key.
  template <class Visit, class Skip>
  HWY_INLINE void for_each(std::int64_t query, const Visit& visit, const Skip& skip) const {
    const auto hide_none = [](Floats v, Floats /*hidden*/) HWY_ATTR { return v; };
    // Vector stores may alias anything but locals.
    const VisibleKeys keys = *this;
    for (std::int64_t key = 0; key < keys.leading_; ++key) visit(key, hide_none);
    for (std::int64_t key = keys.leading_; key < keys.count_; ++key) {
      const QueryBits seeing = keys.words_[key] >> query & first_queries(kLanes);
      // Asking about the whole block keeps this branch predictable under an irregular mask.
      if (keys.words_[key] == keys.all_) {
        visit(key, hide_none);
      } else if (seeing != 0) {
        visit(key, [seeing](Floats v, Floats hidden)
                       HWY_ATTR { return hn::IfThenElse(lanes_of(seeing), v, hidden); });
      } else {
        skip(key);
      }
    }
  }

 private:
  const QueryBits* words_;
  std::int64_t count_;
  QueryBits all_;
  /// The first keys, which every query sees. Under a causal mask or padding at the end, those are nearly all.
  std::int64_t leading_ = 0;
};

/// Calls visit(element of `plane`, element of `tile`) for a block's pairs of a query and a key. The two are
/// each other's transposes, so it takes as many keys at a time as stay in the first-level cache.
template <class T, class Visit>
HWY_INLINE void for_each_pair(const Block& block, Plane<T> plane, float* tile, const Visit& visit) {
  constexpr std::int64_t kKeysAtOnce = 64;
  for (std::int64_t first = 0; first < block.keys.size(); first += kKeysAtOnce) {
    const std::int64_t count = std::min(kKeysAtOnce, block.keys.size() - first);
    for (std::int64_t query = 0; query < block.queries.size(); ++query) {
      T* const row = plane.at(block.queries.begin + query, block.keys.begin + first);
      float* const column = tile + first * kQueryBlock + query;
#pragma GCC unroll 4
      for (std::int64_t key = 0; key < count; ++key)
        visit(row[key * plane.key_stride], column[key * kQueryBlock]);
    }
  }
}

/// By key, for one block of queries at a time.
struct Marks {
  QueryBits* visible;
  QueryBits* kept;
};

/// What the forward op and its gradient share. Both have the forward op's operands as their first inputs.
class AttentionBase : public Kernel {
 protected:
  explicit AttentionBase(const KernelSpec& spec)
      : inputs_(spec.inputs),
        spec_(spec.attributes, queries(), keys()),
        in_bf16_(spec.attributes.find("operands") != nullptr && has_bf16_products() ? &best_bf16_kernel()
                                                                                    : nullptr) {
    for (const Type& output : spec.outputs) outputs_.push_back(Layout::dense(output));
  }

  [[nodiscard]] const AttentionSpec& spec() const { return spec_; }
  [[nodiscard]] Block block_of(Range queries, Range keys) const { return {queries, keys, in_bf16_}; }
  // Heads are counted over all examples.
  [[nodiscard]] std::int64_t heads() const { return inputs_[0].shape[0] * inputs_[0].shape[2]; }
  [[nodiscard]] std::int64_t key_heads() const { return inputs_[1].shape[0] * inputs_[1].shape[2]; }
  /// The query heads that one key head serves.
  [[nodiscard]] std::int64_t group_size() const { return inputs_[0].shape[2] / inputs_[1].shape[2]; }
  [[nodiscard]] std::int64_t queries() const { return inputs_[0].shape[1]; }
  [[nodiscard]] std::int64_t keys() const { return inputs_[1].shape[1]; }
  [[nodiscard]] float scale() const { return static_cast<float>(spec_.scale); }
  /// The factor that is still to be applied to what `score` gives.
  [[nodiscard]] float pending_scale() const { return spec_.bias ? 1 : scale(); }

  [[nodiscard]] Rows<const float> input(const KernelCall& call, std::size_t index, std::int64_t head) const {
    return head_of(call.input<float>(index), inputs_[index], head);
  }
  [[nodiscard]] Rows<float> output(const KernelCall& call, std::size_t index, std::int64_t head) const {
    return head_of(call.output<float>(index), outputs_[index], head);
  }
  template <class T>
  [[nodiscard]] Plane<const T> input_plane(const KernelCall& call, std::size_t index,
                                           std::int64_t head) const {
    return plane_of(call.input<T>(index), inputs_[index], head, inputs_[0].shape[2]);
  }
  [[nodiscard]] Plane<float> output_plane(const KernelCall& call, std::size_t index,
                                          std::int64_t head) const {
    return plane_of(call.output<float>(index), outputs_[index], head, inputs_[0].shape[2]);
  }
  /// Zeroes a head's plane in such an output.
  void clear_plane(const KernelCall& call, std::size_t index, std::int64_t head) const {
    const std::int64_t size = outputs_[index].shape[2] * outputs_[index].shape[3];
    std::fill_n(call.output<float>(index) + head * size, size, 0.0F);
  }
  /// Where a head's log-sums start. With a bias, the largest scores come first, and the rest `queries()`
  /// later.
  [[nodiscard]] std::int64_t log_sums_of(std::int64_t head) const {
    return head * queries() * (spec_.bias ? 2 : 1);
  }

  /// Gives the keys from the first that a block of queries sees to the last, and fills `marks` for them.
  [[nodiscard]] Range mark(const KernelCall& call, std::int64_t head, Range block, Marks marks) const {
    Range seen = keys_in_band(spec_, block, keys());
    mark_band(spec_, block, seen, marks.visible);
    if (spec_.mask)
      seen = apply_mask(input_plane<std::uint8_t>(call, *spec_.mask, head), block, seen, marks.visible);
    if (spec_.dropout_keys)
      draw_dropout(spec_, input_plane<std::uint32_t>(call, *spec_.dropout_keys, head).data, block, seen,
                   marks.kept);
    return seen;
  }

  /// `k` and `q` start at the block's first key and query.
  void score(const KernelCall& call, std::int64_t head, const Block& block, Rows<const float> k,
             Rows<const float> q, Rows<float> scores) const {
    if (queries() == 1 && spec_.mask) {
      // A step of generating text over a masked cache would leave all but one of the GEMM's lanes idle.
      for (std::int64_t key = 0; key < block.keys.size(); ++key)
        hn::Store(splat(dot(k[key], q.data, k.width)), kFloats, scores[key]);
    } else {
      block.score(k, q, scores);
    }
    if (!spec_.bias) return;
    copy_scaled(scores.data, scores.data, block.keys.size() * kQueryBlock, scale());
    const Plane<const float> bias = input_plane<float>(call, *spec_.bias, head);
    if (bias.query_stride != 0)
      return for_each_pair(block, bias, scores.data, [](float term, float& score) { score += term; });
    for (std::int64_t key = 0; key < block.keys.size(); ++key) {
      const Floats term = splat(*bias.at(0, block.keys.begin + key));
      for (float* to = scores[key]; to < scores[key + 1]; to += kLanes)
        hn::Store(hn::Add(hn::Load(kFloats, to), term), kFloats, to);
    }
  }

  /// Applies dropout, if there is any, to a block's weights or to their gradients.
  void drop(const Block block, const QueryBits* kept, float* tile) const {
    if (!spec_.dropout_keys) return;
    const Floats factor = splat(static_cast<float>(1 / (1 - spec_.dropout_rate)));
    for (std::int64_t key = block.keys.begin; key < block.keys.end; ++key, tile += kQueryBlock) {
      const QueryBits bits = kept[key];
      for (std::int64_t query = 0; query < block.queries.size(); query += kLanes) {
        const Floats scaled = hn::Mul(hn::Load(kFloats, tile + query), factor);
        hn::Store(hn::IfThenElseZero(lanes_of(bits >> query), scaled), kFloats, tile + query);
      }
    }
  }

 private:
  std::vector<Layout> inputs_;
  std::vector<Layout> outputs_;
  AttentionSpec spec_;
  const Bf16Kernel* in_bf16_;
};

class Attention final : public AttentionBase {
 public:
  explicit Attention(const KernelSpec& spec) : AttentionBase(spec) {}

  void run(const KernelCall& call) const override {
    // Each part copies its keys and values, so there are no more parts than the team needs.
    const std::int64_t wanted = ceil_div(call.context.team.width(), heads());
    const Ranges parts(queries(), std::min(kQueriesOfTask, ceil_div(queries(), wanted)), kQueryBlock);
    call.context.team.parallel_for(heads() * parts.count(), [&](std::int64_t task) {
      attend(call, task / parts.count(), parts[task % parts.count()]);
    });
  }

 private:
  void attend(const KernelCall& call, std::int64_t head, Range part) const {
    const Rows<const float> q = input(call, 0, head);
    const Rows<float> out = output(call, 0, head);
    const Range band = keys_in_band(spec(), part, keys());
    Workspace workspace(5, band.size() * (q.width + out.width + kQueryBlock) + 2 * keys());
    // One query, as in generating text, reads each row once, so a copy would only cost time.
    const auto rows_in_band = [&](std::size_t index) -> Rows<const float> {
      const Rows<const float> rows = input(call, index, head / group_size()).from(band.begin);
      if (part.size() == 1) return rows;
      return workspace.copy_of(rows, band.size());
    };
    const Rows<const float> k = rows_in_band(1);
    const Rows<const float> v = rows_in_band(2);
    const Rows<float> scores = workspace.matrix(band.size(), kQueryBlock);
    const Marks marks{workspace.words(keys()), workspace.words(keys())};

    for (std::int64_t first = part.begin; first < part.end; first += kQueryBlock) {
      const Range range{first, std::min(first + kQueryBlock, part.end)};
      const Block block = block_of(range, mark(call, head, range, marks));
      PerQuery inverse_totals{};
      score(call, head, block, k.from(block.keys.begin - band.begin), q.from(first), scores);
      exponentiate(block, marks.visible, scores.data, inverse_totals,
                   call.output<float>(1) + log_sums_of(head) + first);
      drop(block, marks.kept, scores.data);
      block.sum_over_keys(scores, v.from(block.keys.begin - band.begin), out.from(first), false);
      for (std::int64_t i = 0; i < range.size(); ++i)
        copy_scaled(out[first + i], out[first + i], out.width, inverse_totals[i]);
    }
  }

  /// Turns scores into softmax weights that are yet to be divided by their total.
  void exponentiate(const Block block, const QueryBits* visible, float* scores, PerQuery& inverse_totals,
                    float* log_sums) const {
    const VisibleKeys visible_keys(block, visible);
    const Floats factor = splat(pending_scale());
    const Floats nothing = splat(kMinusInfinity);
    for_each_vector(block.queries.size(), [&](std::int64_t query, auto lanes) HWY_ATTR {
      float* const column = scores + query;
      const auto scaled = [=](std::int64_t key) HWY_ATTR {
        return hn::Mul(hn::Load(kFloats, column + key * kQueryBlock), factor);
      };
      // Starting from a finite value keeps a query that sees nothing from subtracting infinities.
      Floats largest = splat(std::numeric_limits<float>::lowest());
      visible_keys.for_each(
          query,
          [&](std::int64_t key, auto hide)
              HWY_ATTR { largest = hn::Max(largest, hide(scaled(key), nothing)); },
          [](std::int64_t /*key*/) {});
      Floats total = splat(0);
      visible_keys.for_each(
          query,
          [&](std::int64_t key, auto hide) HWY_ATTR {
            const Floats weight = hide(exp(kFloats, hn::Sub(scaled(key), largest)), splat(0));
            hn::Store(weight, kFloats, column + key * kQueryBlock);
            total = hn::Add(total, weight);
          },
          [=](std::int64_t key) HWY_ATTR { hn::Store(splat(0), kFloats, column + key * kQueryBlock); });
      lanes.store(hn::IfThenZeroElse(hn::Eq(total, splat(0)), hn::Div(splat(1), total)),
                  inverse_totals.data() + query);
      if (spec().bias) {
        lanes.store(largest, log_sums + query);
        lanes.store(log(kFloats, total), log_sums + queries() + query);
      } else {
        lanes.store(hn::Add(largest, log(kFloats, total)), log_sums + query);
      }
    });
  }
};

/// One task takes a whole head, since every block of its queries adds to the gradients of its keys and
/// values. Where heads share those, each has partial sums of its own in scratch memory.
///
/// A team with far more threads than heads has tasks for some queries and tasks for some keys instead. Both
/// compute the scores, and they add in the same order as a task for the whole head.
class AttentionGradient final : public AttentionBase {
 public:
  explicit AttentionGradient(const KernelSpec& spec)
      : AttentionBase(spec), key_width_(spec.inputs[1].shape[3]), value_width_(spec.inputs[2].shape[3]) {}

  [[nodiscard]] std::size_t scratch_bytes() const override {
    return group_size() > 1 ? heads() * keys() * (key_width_ + value_width_) * sizeof(float) : 0;
  }

  void run(const KernelCall& call) const override {
    const Team& team = call.context.team;
    if (group_size() == 0) {
      std::fill_n(call.output<float>(1), key_heads() * keys() * key_width_, 0.0F);
      std::fill_n(call.output<float>(2), key_heads() * keys() * value_width_, 0.0F);
    }
    const std::int64_t threads = team.width() / std::max<std::int64_t>(heads(), 1);
    // The gradient of a bias may be a sum over queries or keys.
    if (threads < kThreadsToSplit || spec().gives_bias_gradient) {
      team.parallel_for(heads(),
                        [&](std::int64_t head) { differentiate(call, head, {{0, queries()}, {0, keys()}}); });
    } else {
      const Ranges of_queries(queries(), ceil_div(queries(), threads / 2), kQueryBlock);
      const Ranges of_keys(keys(), ceil_div(keys(), threads / 2), kQueryBlock);
      const std::int64_t tasks = of_queries.count() + of_keys.count();
      team.parallel_for(heads() * tasks, [&](std::int64_t task) {
        const std::int64_t index = task % tasks - of_keys.count();
        differentiate(call, task / tasks,
                      index < 0 ? Share{{}, of_keys[task % tasks]} : Share{of_queries[index], {}});
      });
    }
    if (group_size() <= 1) return;
    Ranges::of_tasks(team, key_heads() * keys(), group_size() * (key_width_ + value_width_))
        .run(team, [&](Range rows) {
          for (std::int64_t row = rows.begin; row < rows.end; ++row) add_up(call, row / keys(), row % keys());
        });
  }

 private:
  static constexpr std::int64_t kThreadsToSplit = 4;

  /// The queries and the keys of a head whose gradients a task writes.
  struct Share {
    Range queries, keys;
  };

  /// A task's dense matrices: those of all keys, of one block of queries, and of one block of both.
  struct Matrices {
    Rows<float> k, v, dk, dv;
    Rows<float> q, dq, d_out;
    Rows<float> weights, d_scores;
    Marks marks;
  };

  /// Where a head's part of the gradient of its keys goes, for output 1, or that of its values, for 2.
  [[nodiscard]] Rows<float> share_of(const KernelCall& call, std::size_t output_index,
                                     std::int64_t head) const {
    if (group_size() == 1) return output(call, output_index, head);
    const std::int64_t stride = key_width_ + value_width_;
    float* const rows = reinterpret_cast<float*>(call.scratch) + head * keys() * stride;
    return output_index == 1 ? Rows<float>{rows, stride, key_width_}
                             : Rows<float>{rows + key_width_, stride, value_width_};
  }

  void add_up(const KernelCall& call, std::int64_t key_head, std::int64_t key) const {
    for (const std::size_t index : {1, 2}) {
      const Rows<float> first = share_of(call, index, key_head * group_size());
      float* const total = output(call, index, key_head)[key];
      std::fill_n(total, first.width, 0.0F);
      fold_rows<Sum>(first[key], group_size(), keys() * first.stride, first.width, total);
    }
  }

  void differentiate(const KernelCall& call, std::int64_t head, Share share) const {
    const Range read = share.queries.size() > 0 && share.keys.size() == 0
                           ? keys_in_band(spec(), share.queries, keys())
                           : share.keys;
    const Rows<const float> k = input(call, 1, head / group_size());
    const Rows<const float> v = input(call, 2, head / group_size());
    Workspace workspace(
        11, (2 * keys() + 2 * kQueryBlock) * (k.width + v.width) + 2 * kKeyBlock * kQueryBlock + 2 * keys());
    const Matrices m{.k = workspace.matrix(keys(), k.width),
                     .v = workspace.matrix(keys(), v.width),
                     .dk = workspace.matrix(keys(), k.width),
                     .dv = workspace.matrix(keys(), v.width),
                     .q = workspace.matrix(kQueryBlock, k.width),
                     .dq = workspace.matrix(kQueryBlock, k.width),
                     .d_out = workspace.matrix(kQueryBlock, v.width),
                     .weights = workspace.matrix(kKeyBlock, kQueryBlock),
                     .d_scores = workspace.matrix(kKeyBlock, kQueryBlock),
                     .marks = {workspace.words(keys()), workspace.words(keys())}};
    copy_rows(k.from(read.begin), read.size(), m.k.from(read.begin));
    copy_rows(v.from(read.begin), read.size(), m.v.from(read.begin));
    const auto [first_key, end_key] = share.keys;
    std::fill(m.dk[first_key], m.dk[end_key], 0.0F);
    std::fill(m.dv[first_key], m.dv[end_key], 0.0F);
    if (spec().gives_bias_gradient) clear_plane(call, 3, head);
    const Range met = share.keys.size() > 0 ? Range{0, queries()} : share.queries;
    for (std::int64_t first = met.begin; first < met.end; first += kQueryBlock)
      add_queries(call, head, {first, std::min(first + kQueryBlock, met.end)}, share, m);
    copy_rows(m.dk.from(first_key), share.keys.size(), share_of(call, 1, head).from(first_key));
    copy_rows(m.dv.from(first_key), share.keys.size(), share_of(call, 2, head).from(first_key));
  }

  /// Writes the gradient of a block of queries, and adds to the others, as far as they are in `share`.
  void add_queries(const KernelCall& call, std::int64_t head, Range range, Share share,
                   const Matrices& m) const {
    const bool of_queries = share.queries.size() > 0;
    Range seen = mark(call, head, range, m.marks);
    if (!of_queries) {
      seen = {std::max(seen.begin, share.keys.begin), std::min(seen.end, share.keys.end)};
      if (seen.size() <= 0) return;
    }
    // The forward op's two outputs and the cotangent follow its operands.
    const std::size_t out = spec().operands;
    copy_rows(input(call, 0, head).from(range.begin), range.size(), m.q);
    copy_rows(input(call, out + 2, head).from(range.begin), range.size(), m.d_out);
    std::fill(m.dq.data, m.dq[range.size()], 0.0F);
    const PerQuery baselines = dot_rows(input(call, out, head).from(range.begin), m.d_out, range.size());
    const float* const log_sums = call.input<float>(out + 1) + log_sums_of(head) + range.begin;
    const Ranges key_blocks(seen.size(), kKeyBlock);
    for (std::int64_t index = 0; index < key_blocks.count(); ++index) {
      const std::int64_t key = seen.begin + key_blocks[index].begin;
      const Block block = block_of(range, {key, key + key_blocks[index].size()});
      score(call, head, block, m.k.from(key), m.q, m.weights);
      block.score(m.v.from(key), m.d_out, m.d_scores);
      drop(block, m.marks.kept, m.d_scores.data);
      through_softmax(block, m.marks.visible, log_sums, baselines, m.weights.data, m.d_scores.data);
      drop(block, m.marks.kept, m.weights.data);
      if (spec().gives_bias_gradient)
        for_each_pair(block, output_plane(call, 3, head), m.d_scores.data,
                      [](float& sum, float term) { sum += term; });
      if (spec().bias)
        copy_scaled(m.d_scores.data, m.d_scores.data, block.keys.size() * kQueryBlock, scale());
      if (share.keys.size() > 0) {
        block.add_over_queries(m.weights, m.d_out, m.dv.from(key));
        block.add_over_queries(m.d_scores, m.q, m.dk.from(key));
      }
      if (of_queries) block.sum_over_keys(m.d_scores, m.k.from(key), m.dq, true);
    }
    if (of_queries) copy_rows(m.dq, range.size(), output(call, 0, head).from(range.begin));
  }

  static PerQuery dot_rows(Rows<const float> a, Rows<const float> b, std::int64_t count) {
    PerQuery dots{};
    for (std::int64_t row = 0; row < count; ++row) dots[row] = dot(a[row], b[row], a.width);
    return dots;
  }

  /// Turns scores into softmax weights, and the weights' gradients into those of the scores. A query's
  /// baseline is the weighted mean of its weights' gradients, which equals out . d_out.
  void through_softmax(const Block block, const QueryBits* visible, const float* log_sums,
                       const PerQuery& baselines, float* scores, float* gradients) const {
    const VisibleKeys visible_keys(block, visible);
    const Floats factor = splat(pending_scale());
    for_each_vector(block.queries.size(), [&](std::int64_t query, auto lanes) HWY_ATTR {
      const Floats shift = lanes.load(log_sums + query);
      // Where a bias of minus infinity hides every key, the total is 0, and the weights have to be 0 too.
      const Floats rest =
          spec().bias ? hn::Max(lanes.load(log_sums + queries() + query), splat(0)) : splat(0);
      const Floats baseline = lanes.load(baselines.data() + query);
      const auto write = [=](std::int64_t key, Floats weight, Floats gradient) HWY_ATTR {
        hn::Store(weight, kFloats, scores + key * kQueryBlock + query);
        hn::Store(gradient, kFloats, gradients + key * kQueryBlock + query);
      };
      visible_keys.for_each(
          query,
          [=](std::int64_t key, auto hide) HWY_ATTR {
            const std::int64_t at = key * kQueryBlock + query;
            const Floats score = hn::Mul(hn::Load(kFloats, scores + at), factor);
            const Floats weight = exp(kFloats, hn::Sub(hn::Sub(score, shift), rest));
            const Floats gradient =
                hn::Mul(hn::Mul(hn::Sub(hn::Load(kFloats, gradients + at), baseline), factor), weight);
            write(key, hide(weight, splat(0)), hide(gradient, splat(0)));
          },
          [=](std::int64_t key) HWY_ATTR { write(key, splat(0), splat(0)); });
    });
  }

  std::int64_t key_width_, value_width_;
};

KernelPtr bind_attention(const KernelSpec& spec) { return bind_kernel<Attention>(spec); }
KernelPtr bind_attention_gradient(const KernelSpec& spec) { return bind_kernel<AttentionGradient>(spec); }

}  // namespace
}  // namespace shoal::detail::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shoal::detail::cpu {
namespace {

HWY_EXPORT(bind_attention);
HWY_EXPORT(bind_attention_gradient);

/// A mask is read through any strides.
bool has_whole_rows(std::size_t /*input*/, const Layout& layout) {
  return layout.rank() == 4 && (layout.strides[3] == 1 || layout.dtype == DType::boolean);
}

const Registration kAttention({"attention", SHOAL_BIND_BEST(bind_attention), only_f32, has_whole_rows});
const Registration kAttentionGradient({"attention_grad", SHOAL_BIND_BEST(bind_attention_gradient), only_f32,
                                       has_whole_rows});

}  // namespace
}  // namespace shoal::detail::cpu
#endif
