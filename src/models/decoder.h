#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "models/placed_weights.h"
#include "shoal/model_family.h"

namespace shoal::detail {

/// Continues many sequences of tokens at once, which is called continuous batching.
///
/// A sequence reads its prompt alone, into a cache of its own. It then gets a row of the shared cache, and
/// all those rows take one step together. Both kinds of step compute a sequence in a way that depends on
/// nothing but its own tokens.
class Decoder {
 public:
  using Tokens = std::vector<std::int32_t>;

  struct Drawn {
    std::int64_t id;
    /// Nothing if the logits are not finite.
    std::optional<std::int32_t> token;
  };

  /// Only tokens below `known_tokens` are drawn.
  Decoder(const models::Network& network, std::int64_t known_tokens, const std::vector<Device>& devices);

  /// Gives the sequence's id.
  std::int64_t add(Tokens prompt, const models::SamplingOptions& options);
  void remove(std::int64_t id) { sequences_.erase(id); }
  /// A sequence draws nothing while it reads a long prompt, or waits for memory.
  std::vector<Drawn> step();

  [[nodiscard]] std::size_t compile_count() const {
    return extend_.compile_count() + read_window_.compile_count();
  }

 private:
  /// The leaves of a family's cache.
  struct Cache {
    Arrays leaves{};
    std::int64_t rows = 0, capacity = 0;
  };

  struct Sequence {
    Tokens text;
    models::SamplingOptions options;
    std::size_t drawn = 0;
    /// The cache has the tokens from `first` to before `cached`.
    std::size_t first = 0, cached = 0;
    /// It has one of these two, once it has read anything.
    Cache own{};
    std::optional<std::int64_t> row{};
  };

  using EmptyCache = std::function<Arrays(const Arrays& leaves, std::int64_t capacity)>;
  using Extend = std::function<std::pair<Arrays, Array>(const Arrays& leaves, Arrays cache, const Array& ids,
                                                        const Array& positions)>;
  using ReadWindow = std::function<Array(const Arrays& leaves, const Array& ids, const Array& last)>;

  [[nodiscard]] std::int64_t capacity_for(const Sequence& sequence) const;
  /// The logits after the whole text, once it has been read.
  std::optional<Array> read_alone(Sequence& sequence);
  /// Those of `waiting` that fit the memory, each with a row of the shared cache.
  std::vector<std::int64_t> seat(const std::vector<std::int64_t>& waiting);
  void rebuild_shared(const std::vector<std::int64_t>& members, std::int64_t rows, std::int64_t capacity);
  Drawn draw(std::int64_t id, std::span<float> logits);

  models::Network like_;
  const models::Architecture& architecture_;
  std::int64_t context_, known_tokens_;
  bool has_positions_;
  PlacedWeights weights_;
  /// Compiled, so that the cache is made on the devices and not sent there.
  Transformed<EmptyCache, Jit> empty_cache_;
  Transformed<Extend, Jit> extend_;
  Transformed<ReadWindow, Jit> read_window_;
  /// Of one row with one position. Nothing for a model that keeps no cache.
  std::optional<std::int64_t> cache_bytes_;
  /// By id, and so by age.
  std::map<std::int64_t, Sequence> sequences_;
  std::int64_t next_id_ = 0;
  Cache shared_;
};

}  // namespace shoal::detail
