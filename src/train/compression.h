#pragma once

#include <functional>
#include <string_view>

#include "shoal/cancellation.h"
#include "shoal/tree.h"

namespace shoal::detail {

/// `TrainerOptions::compress`, read.
struct Compression {
  enum class Kind : std::uint8_t { none, fp16, bf16, topk, powersgd };

  static Compression parse(std::string_view text);

  Kind kind = Kind::none;
  /// The fraction of top-k, or the rank of PowerSGD.
  double amount = 0;

  /// Whether a worker carries what it left out over to the next step.
  [[nodiscard]] bool has_feedback() const { return kind == Kind::topk || kind == Kind::powersgd; }
};

/// What a strategy remembers from step to step. A missing entry is at its start.
struct StrategyState {
  /// The same on all workers.
  NamedArrays shared;
  NamedArrays own;
};

/// Sums floating-point arrays over the workers, roughly. It changes `state` only once nothing can fail.
using CompressedSum = std::function<Arrays(const Arrays& own, StrategyState& state)>;

CompressedSum compressed_sum(const Compression& compression, const WaitLimit& wait);

/// `x` as one of `terms` terms of a 16-bit sum, limited so that the sum cannot overflow.
Array to_16_bits(const Array& x, Compression::Kind kind, int terms);

}  // namespace shoal::detail
