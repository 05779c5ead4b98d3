#include "models/decoder.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <tuple>

#include "base/fail.h"
#include "base/numeric.h"
#include "models/sampling.h"
#include "shoal/deferred.h"
#include "shoal/math.h"
#include "shoal/precision.h"

namespace shoal::detail {
namespace {

/// A prompt is read this many tokens at a time, so that a long one holds up the other sequences only briefly.
constexpr std::int64_t kLongestChunk = 256;
/// Each shape is compiled once, so a chunk is padded to a multiple of this.
constexpr std::int64_t kChunkMultiple = 32;
constexpr std::int64_t kLeastCapacity = 256;
/// Beyond this many rows a step is bound by arithmetic, and more of them gain nothing.
constexpr std::int64_t kMostRows = 16;
/// Rebuilding the shared cache holds the old one, its rows and the new one.
constexpr std::int64_t kCopiesOfCache = 4;
constexpr std::int32_t kPadding = -1;

std::int64_t power_of_two_from(std::size_t count) { return static_cast<std::int64_t>(std::bit_ceil(count)); }

/// One row of a cache's leaf, cut or filled with zeros to `shape`.
Array row_of(const Array& leaf, std::int64_t row, Shape shape) {
  Shape starts(shape.size());
  Shape stops{row + 1};
  starts.front() = row;
  std::vector<std::pair<std::int64_t, std::int64_t>> widths(1);
  for (int axis = 1; axis < leaf.ndim(); ++axis) {
    stops.push_back(std::min(shape[axis], leaf.shape(axis)));
    widths.emplace_back(0, shape[axis] - stops.back());
  }
  const Array kept = leaf.shape() == stops && row == 0 ? leaf : slice(leaf, starts, stops);
  shape.front() = 1;
  return kept.shape() == shape ? kept : pad(kept, widths);
}

models::Network checked(const models::Network& network) {
  if (!network.architecture().spec().reads_text())
    fail("generate: this model predicts classes, not text. Use a llama, a gpt or an lstm.");
  return network;
}

}  // namespace

Decoder::Decoder(const models::Network& network, std::int64_t known_tokens,
                 const std::vector<Device>& devices)
    : like_(skeleton_of(checked(network))),
      architecture_(like_.architecture()),
      context_(architecture_.spec().context),
      known_tokens_(known_tokens),
      has_positions_(models::find_family(architecture_.spec().kind).has_positions),
      weights_(PlacedWeights::place(network, devices)),
      empty_cache_(
          [&model = architecture_](const Arrays& leaves, std::int64_t capacity) {
            return model.empty_cache(leaves, 1, capacity).value();
          },
          Jit({.devices = weights_.devices})),
      extend_(
          [&model = architecture_](const Arrays& leaves, Arrays cache, const Array& ids,
                                   const Array& positions) {
            const auto extend = [&] {
              Array logits = model.extend(leaves, ids, positions, cache);
              return std::pair{cache, astype(logits, DType::f32)};
            };
            return ids.shape(1) == 1 ? batch_invariant(extend)() : extend();
          },
          Jit({.donate_argnums = {1}, .devices = weights_.devices})),
      read_window_(
          [&model = architecture_](Arrays leaves, const Array& ids, const Array& last) {
            nn::Pass pass = nn::Pass::evaluation();
            return take(model.forward(leaves, ids, pass)[0], last, 0);
          },
          Jit({.devices = weights_.devices})) {
  if (const std::optional<Arrays> cache = architecture_.empty_cache(weights_.leaves, 1, 1)) {
    cache_bytes_ =
        std::transform_reduce(cache->begin(), cache->end(), std::int64_t{0}, std::plus(),
                              [](const Array& leaf) { return static_cast<std::int64_t>(leaf.nbytes()); });
  }
}

std::int64_t Decoder::add(Tokens prompt, const models::SamplingOptions& options) {
  check_sampling(options);
  const std::int64_t outputs = architecture_.spec().outputs;
  if (prompt.empty()) fail("generate: the prompt is empty. Give at least one token to continue.");
  for (const std::int32_t token : prompt) {
    if (token < 0 || token >= outputs)
      fail("generate: the prompt has the token {}. This model knows 0 to {}.", token, outputs - 1);
  }
  sequences_.emplace(next_id_, Sequence{std::move(prompt), options});
  return next_id_++;
}

std::vector<Decoder::Drawn> Decoder::step() {
  std::vector<Drawn> drawn;
  std::vector<std::int64_t> waiting;
  std::int64_t count = 0;
  std::int64_t bytes = 0;
  std::int64_t read = 0;
  for (auto& [id, sequence] : sequences_) {
    // Sequences begin in the order of their coming, once there is room for their caches.
    bytes += capacity_for(sequence) * cache_bytes_.value_or(0);
    const bool has_begun = sequence.cached > 0 || sequence.drawn > 0;
    ++count;
    if (count > 1 && !has_begun && (count > kMostRows || bytes * kCopiesOfCache > weights_.spare_bytes))
      break;
    // Past the context every token moves to another position, so nothing in the cache holds any more.
    if ((has_positions_ || !cache_bytes_) &&
        std::cmp_greater(sequence.text.size() - sequence.first, context_)) {
      sequence.first = sequence.cached = sequence.text.size() - context_;
      sequence.row.reset();
    }
    if (cache_bytes_ && sequence.cached > sequence.first && sequence.cached + 1 == sequence.text.size()) {
      waiting.push_back(id);
      continue;
    }
    if (read >= kLongestChunk) continue;
    read += static_cast<std::int64_t>(sequence.text.size() - std::max(sequence.first, sequence.cached));
    if (const std::optional<Array> logits = read_alone(sequence)) {
      std::vector<float> values = logits->to_vector<float>();
      drawn.push_back(draw(id, values));
    }
  }
  const std::vector<std::int64_t> members = seat(waiting);
  if (members.empty()) return drawn;
  Tokens ids(shared_.rows);
  Tokens positions(shared_.rows, kPadding);
  for (const std::int64_t id : members) {
    Sequence& sequence = sequences_.at(id);
    ids[sequence.row.value()] = sequence.text.back();
    positions[sequence.row.value()] = static_cast<std::int32_t>(sequence.cached++ - sequence.first);
  }
  Array logits;
  std::tie(shared_.leaves, logits) = extend_(weights_.leaves, shared_.leaves, Array(ids, {shared_.rows, 1}),
                                             Array(positions, {shared_.rows, 1}));
  std::vector<float> values = logits.to_vector<float>();
  for (const std::int64_t id : members)
    drawn.push_back(draw(id, std::span(values).subspan(sequences_.at(id).row.value() * logits.shape(1))));
  return drawn;
}

std::int64_t Decoder::capacity_for(const Sequence& sequence) const {
  if (!has_positions_) return 1;
  return std::min(context_,
                  std::max(kLeastCapacity, power_of_two_from(sequence.text.size() - sequence.first)));
}

std::optional<Array> Decoder::read_alone(Sequence& sequence) {
  const std::span<const std::int32_t> text = sequence.text;
  if (!cache_bytes_) {
    // The model does not look ahead, so padding changes nothing, and one program serves every length.
    Tokens window(text.begin() + static_cast<std::ptrdiff_t>(sequence.first), text.end());
    const Array last(Tokens{static_cast<std::int32_t>(window.size()) - 1}, {});
    window.resize(context_);
    return read_window_(weights_.leaves, Array(window, {1, context_}), last);
  }
  if (sequence.cached == sequence.first) {
    const std::int64_t capacity = capacity_for(sequence);
    sequence.own = {empty_cache_(weights_.leaves, capacity), 1, capacity};
  }
  Array logits;
  for (const std::size_t end = std::min<std::size_t>(text.size(), sequence.cached + kLongestChunk);
       sequence.cached < end;) {
    // A recurrent model has no way to pass over padding, so it reads token by token.
    const auto count = static_cast<std::int64_t>(has_positions_ ? end - sequence.cached : 1);
    const std::int64_t length = count == 1 ? 1 : std::min(round_up(count, kChunkMultiple), context_);
    Tokens ids(length - count);
    Tokens positions(length - count, kPadding);
    while (std::ssize(ids) < length) {
      ids.push_back(text[sequence.cached]);
      positions.push_back(static_cast<std::int32_t>(sequence.cached++ - sequence.first));
    }
    std::tie(sequence.own.leaves, logits) =
        extend_(weights_.leaves, sequence.own.leaves, Array(ids, {1, length}), Array(positions, {1, length}));
  }
  return sequence.cached == text.size() ? std::optional(logits) : std::nullopt;
}

std::vector<std::int64_t> Decoder::seat(const std::vector<std::int64_t>& waiting) {
  std::vector<std::int64_t> members;
  std::int64_t capacity = 0;
  for (const std::int64_t id : waiting) {
    const std::int64_t needed = std::max(capacity, capacity_for(sequences_.at(id)));
    const std::int64_t rows = power_of_two_from(members.size() + 1);
    if (rows > kMostRows ||
        (rows > 1 && rows * needed * cache_bytes_.value() * kCopiesOfCache > weights_.spare_bytes))
      break;
    members.push_back(id);
    capacity = needed;
  }
  const auto has_row = [&](std::int64_t id) { return sequences_.at(id).row.has_value(); };
  const std::int64_t rows = members.empty() ? 0 : power_of_two_from(members.size());
  if (rows != shared_.rows || capacity != shared_.capacity || !std::ranges::all_of(members, has_row) ||
      std::ranges::any_of(std::span(waiting).subspan(members.size()), has_row))
    rebuild_shared(members, rows, capacity);
  return members;
}

void Decoder::rebuild_shared(const std::vector<std::int64_t>& members, std::int64_t rows,
                             std::int64_t capacity) {
  const auto shapes_for = [&](std::int64_t positions) {
    return shoal::defer([&] { return architecture_.empty_cache(weights_.leaves, 1, positions).value(); });
  };
  for (auto& entry : sequences_) {
    Sequence& sequence = entry.second;
    if (!sequence.row || std::ranges::count(members, entry.first) > 0) continue;
    const auto take_own = [&](const Array& leaf, const Array& like) {
      return row_of(leaf, sequence.row.value(), like.shape());
    };
    sequence.own = {tree_map(take_own, shared_.leaves, shapes_for(capacity_for(sequence))), 1,
                    capacity_for(sequence)};
    sequence.row.reset();
  }
  Cache rebuilt{members.empty() ? Arrays() : shapes_for(capacity), rows, capacity};
  for (std::size_t i = 0; i < rebuilt.leaves.size(); ++i) {
    Arrays parts;
    for (const std::int64_t id : members) {
      const Sequence& sequence = sequences_.at(id);
      parts.push_back(row_of((sequence.row ? shared_ : sequence.own).leaves[i], sequence.row.value_or(0),
                             rebuilt.leaves[i].shape()));
    }
    // A row without a sequence may hold anything.
    parts.resize(rows, Array(parts.front()));
    rebuilt.leaves[i] = rows == 1 ? parts.front() : concatenate(parts);
  }
  shared_ = std::move(rebuilt);
  for (std::size_t row = 0; row < members.size(); ++row) {
    sequences_.at(members[row]).row = row;
    sequences_.at(members[row]).own = {};
  }
}

Decoder::Drawn Decoder::draw(std::int64_t id, std::span<float> logits) {
  Sequence& sequence = sequences_.at(id);
  const std::optional<std::int32_t> token =
      sample_token(logits.first(known_tokens_), sequence.text, sequence.drawn++, sequence.options);
  sequence.text.push_back(token.value_or(0));
  return {id, token};
}

}  // namespace shoal::detail
