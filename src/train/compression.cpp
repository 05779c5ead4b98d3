#include "train/compression.h"

#include <charconv>
#include <cmath>

#include "base/fail.h"
#include "shoal/distributed.h"
#include "shoal/math.h"
#include "train/power_sgd.h"
#include "train/top_k.h"

namespace shoal::detail {

Compression Compression::parse(std::string_view text) {
  if (text == "none") return {};
  if (text == "fp16") return {Kind::fp16};
  if (text == "bf16") return {Kind::bf16};
  const auto amount_after = [&](std::string_view prefix) {
    double amount = 0;
    const bool read =
        text.starts_with(prefix) && std::from_chars(text.begin() + prefix.size(), text.end(), amount) ==
                                        std::from_chars_result{text.end(), {}};
    return read ? amount : 0;
  };
  constexpr double kHighestRank = 256;
  if (const double fraction = amount_after("topk:"); fraction > 0 && fraction <= 1)
    return {Kind::topk, fraction};
  if (const double rank = amount_after("powersgd:");
      rank >= 1 && rank <= kHighestRank && rank == std::floor(rank))
    return {Kind::powersgd, rank};
  fail(
      "compress is \"{}\". Choose none, fp16, bf16, topk:FRACTION with a fraction up to 1, such as "
      "topk:0.01, or "
      "powersgd:RANK with a rank from 1 to {}, such as powersgd:4.",
      text, kHighestRank);
}

Array to_16_bits(const Array& x, Compression::Kind kind, int terms) {
  if (kind == Compression::Kind::bf16) return astype(x, DType::bf16);
  // Half of the largest f16, since every partial sum may be rounded up.
  const double largest = 32752.0 / terms;
  return astype(clip(x, -largest, largest), DType::f16);
}

CompressedSum compressed_sum(const Compression& compression, const WaitLimit& wait) {
  if (compression.kind == Compression::Kind::topk) return top_k_sum(compression.amount, wait);
  if (compression.kind == Compression::Kind::powersgd)
    return power_sgd_sum(static_cast<int>(compression.amount), wait);
  return [kind = compression.kind, wait](const Arrays& own, StrategyState& /*state*/) {
    const auto narrow = [&](const Array& x) {
      return kind == Compression::Kind::none ? x : to_16_bits(x, kind, process_count());
    };
    return tree_map([](const Array& sum, const Array& like) { return astype(sum, like.dtype()); },
                    distributed::all_sum(tree_map(narrow, own), wait), own);
  };
}

}  // namespace shoal::detail
