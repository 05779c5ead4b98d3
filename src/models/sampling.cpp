#include "models/sampling.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <map>
#include <numeric>
#include <utility>

#include "base/fail.h"
#include "runtime/backend.h"
#include "shoal/jit.h"
#include "shoal/random.h"

namespace shoal::detail {
namespace {

constexpr float kNever = -std::numeric_limits<float>::infinity();

/// The places of the `count` largest, from the largest on. Of equal ones, the first comes first.
std::vector<std::int32_t> likeliest(std::span<const float> logits, std::vector<std::int32_t> places,
                                    std::size_t count) {
  std::ranges::partial_sort(
      places, places.begin() + static_cast<std::ptrdiff_t>(count),
      [&](std::int32_t a, std::int32_t b) { return logits[a] != logits[b] ? logits[a] > logits[b] : a < b; });
  places.resize(count);
  return places;
}

std::vector<std::int32_t> all_places(std::size_t count) {
  std::vector<std::int32_t> places(count);
  std::iota(places.begin(), places.end(), 0);
  return places;
}

void penalise(std::span<float> logits, std::span<const std::int32_t> text, std::size_t drawn,
              const models::SamplingOptions& options) {
  if (options.repetition_penalty == 1 && options.presence_penalty == 0 && options.frequency_penalty == 0)
    return;
  std::map<std::int32_t, int> times_drawn;
  for (std::size_t i = 0; i < text.size(); ++i) times_drawn[text[i]] += i + drawn >= text.size() ? 1 : 0;
  for (const auto& [token, times] : times_drawn) {
    if (std::cmp_greater_equal(token, logits.size())) continue;
    const double logit = logits[token];
    const double scaled = logit > 0 ? logit / options.repetition_penalty : logit * options.repetition_penalty;
    logits[token] = static_cast<float>(scaled - (times > 0 ? options.presence_penalty : 0) -
                                       times * options.frequency_penalty);
  }
}

/// Rules out all but the fewest likeliest that together have the probability `share`. The largest logit is 0.
void keep_nucleus(std::vector<float>& logits, double share) {
  double total = 0;
  for (const float logit : logits) total += std::exp(logit);
  // All that are less likely than this cannot make up the rest together, so they need no sorting.
  const double least = std::log((1 - share) * total / static_cast<double>(logits.size() + 1));
  std::vector<std::int32_t> places = all_places(logits.size());
  std::erase_if(places, [&](std::int32_t place) { return logits[place] < least; });
  std::vector<float> kept(logits.size(), kNever);
  double missing = share * total;
  for (const std::int32_t place : likeliest(logits, places, places.size())) {
    kept[place] = logits[place];
    missing -= std::exp(logits[place]);
    if (missing <= 0) break;
  }
  logits = std::move(kept);
}

std::int32_t draw_place(const std::vector<float>& logits, std::uint64_t seed, std::size_t drawn) {
  const auto choose = [](const Array& key, const Array& position, const Array& scaled) {
    return random::categorical(random::fold_in(key, position), scaled);
  };
  static const auto kDraw = jit(choose, {.devices = {host_devices().front()}});
  return kDraw(random::key(seed), Array(std::vector{static_cast<std::uint32_t>(drawn)}, Shape{}),
               array(logits))
      .item<std::int32_t>();
}

}  // namespace

void check_sampling(const models::SamplingOptions& options) {
  if (!(options.temperature >= 0 && std::isfinite(options.temperature)))
    fail("generate: the temperature is {}. Make it finite and at least 0.", options.temperature);
  if (options.top_k < 0)
    fail("generate: top-k is {}. Make it at least 1, or 0 to draw among all tokens.", options.top_k);
  if (!(options.top_p >= 0 && options.top_p <= 1))
    fail("generate: top-p is {}. Choose from 0 to 1.", options.top_p);
  constexpr double kLargestPenalty = 100;
  if (!(options.repetition_penalty >= 1 / kLargestPenalty && options.repetition_penalty <= kLargestPenalty))
    fail("generate: the repetition penalty is {}. Choose one near 1, such as 1.1.",
         options.repetition_penalty);
  for (const double penalty : {options.presence_penalty, options.frequency_penalty}) {
    if (!(std::abs(penalty) <= 2))
      fail("generate: a penalty for presence or frequency is {}. Choose from -2 to 2.", penalty);
  }
}

std::optional<std::int32_t> sample_token(std::span<float> logits, std::span<const std::int32_t> text,
                                         std::size_t drawn, const models::SamplingOptions& options) {
  penalise(logits, text, drawn, options);
  const auto best = std::ranges::max_element(logits);
  if (!std::isfinite(*best) || std::ranges::any_of(logits, [](float logit) { return std::isnan(logit); }))
    return std::nullopt;
  if (options.temperature == 0) return best - logits.begin();

  const bool has_top_k = options.top_k > 0 && options.top_k < std::ssize(logits);
  std::vector<std::int32_t> tokens = all_places(logits.size());
  if (has_top_k) tokens = likeliest(logits, std::move(tokens), options.top_k);
  std::vector<float> scaled;
  scaled.reserve(tokens.size());
  // With the best at 0, a small temperature cannot overflow upward.
  const auto temperature = static_cast<float>(std::clamp<double>(
      options.temperature, std::numeric_limits<float>::min(), std::numeric_limits<float>::max()));
  for (const std::int32_t token : tokens) scaled.push_back((logits[token] - *best) / temperature);
  if (options.top_p < 1) keep_nucleus(scaled, options.top_p);
  // Each size is compiled once, and a place draws the same noise whatever follows it.
  scaled.resize(std::min(std::bit_ceil(scaled.size()), logits.size()), kNever);
  return tokens[draw_place(scaled, options.seed, drawn)];
}

}  // namespace shoal::detail
