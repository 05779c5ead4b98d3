#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include <fmt/core.h>

#include "shoal/error.h"
#include "shoal/jit.h"
#include "shoal/manipulation.h"
#include "shoal/math.h"
#include "shoal/models.h"
#include "shoal/random.h"

namespace shoal::models {

/// What a model remembers of the text so far.
class Generator::Decoder {
 public:
  Decoder() = default;
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;
  virtual ~Decoder() = default;

  /// Draws a token and takes it into the text.
  virtual std::int32_t next() = 0;
  [[nodiscard]] virtual std::size_t compile_count() const = 0;
};

namespace {

using Tokens = std::vector<std::int32_t>;

Array scalar(std::size_t value) { return {std::vector{static_cast<std::uint32_t>(value)}, Shape{}}; }

/// The token at `position` of the continuation. It is -1 if the logits cannot be ranked.
Array sample(const Array& logits, const Array& position, const SamplingOptions& options) {
  const Array best = max(logits);
  Array token = argmax(logits);
  if (options.temperature > 0) {
    const Array key = random::fold_in(random::key(options.seed), position);
    // With the best at 0, a small temperature cannot overflow upward.
    const Array scaled = where(logits == best, 0.0, (logits - best) / options.temperature);
    if (options.top_k > 0 && options.top_k < logits.size()) {
      const TopK likeliest = top_k(scaled, options.top_k);
      token = take(likeliest.indices, random::categorical(key, likeliest.values));
    } else {
      token = random::categorical(key, scaled);
    }
  }
  return where(isfinite(best), token, -1);
}

std::int32_t read_token(const Array& sampled) {
  const auto token = sampled.item<std::int32_t>();
  if (token < 0) throw Diverged("generate: the model's logits are not finite. Use other weights.");
  return token;
}

struct GptStep {
  Array operator()(const Gpt& gpt, const Array& window, const Array& last, const Array& position) const {
    nn::Pass pass = nn::Pass::evaluation();
    return sample(gpt.tokens.attend(take(gpt.features(window, pass)[0], last)), position, options);
  }
  SamplingOptions options;
};

/// Runs over a full window each time. Attention is causal, so the padding after the text changes nothing.
class GptDecoder final : public Generator::Decoder {
 public:
  GptDecoder(const Gpt& gpt, const Tokens& prompt, const SamplingOptions& options)
      : gpt_(gpt), context_(gpt.positions.table.shape(0)), step_(jit(GptStep{options})) {
    window_.assign(prompt.end() - std::min<std::int64_t>(context_, std::ssize(prompt)), prompt.end());
  }

  std::int32_t next() override {
    Tokens padded = window_;
    padded.resize(static_cast<std::size_t>(context_));
    const std::int32_t token =
        read_token(step_(gpt_, Array(padded, {1, context_}), scalar(window_.size() - 1), scalar(drawn_++)));
    if (std::ssize(window_) == context_) window_.erase(window_.begin());
    window_.push_back(token);
    return token;
  }

  [[nodiscard]] std::size_t compile_count() const override { return step_.compile_count(); }

 private:
  Gpt gpt_;
  std::int64_t context_;
  decltype(jit(GptStep{})) step_;
  Tokens window_;
  std::size_t drawn_ = 0;
};

struct LstmStep {
  std::pair<LstmStack::State, Array> operator()(const LstmStack& lstm, const LstmStack::State& state,
                                                const Array& token, const Array& position) const {
    nn::Pass pass = nn::Pass::evaluation();
    auto [next, logits] = lstm(token, state, pass);
    return {std::move(next), sample(reshape(logits, {-1}), position, options)};
  }
  SamplingOptions options;
};

/// Carries the state along, so a token costs one step however long the text is.
class LstmDecoder final : public Generator::Decoder {
 public:
  LstmDecoder(const LstmStack& lstm, const Tokens& prompt, const SamplingOptions& options)
      : lstm_(lstm), state_(lstm.zero_state(1)), step_(jit(LstmStep{options})), unread_(prompt.back()) {
    for (std::size_t i = 0; i + 1 < prompt.size(); ++i) feed(prompt[i], 0);
  }

  std::int32_t next() override {
    unread_ = read_token(feed(unread_, drawn_++));
    return unread_;
  }

  [[nodiscard]] std::size_t compile_count() const override { return step_.compile_count(); }

 private:
  Array feed(std::int32_t token, std::size_t position) {
    auto [state, sampled] = step_(lstm_, state_, Array(Tokens{token}, {1, 1}), scalar(position));
    state_ = std::move(state);
    return sampled;
  }

  LstmStack lstm_;
  LstmStack::State state_;
  decltype(jit(LstmStep{})) step_;
  std::int32_t unread_;
  std::size_t drawn_ = 0;
};

void check_prompt(const Tokens& prompt, const nn::Embedding& vocabulary) {
  if (prompt.empty())
    throw InvalidArgument("generate: the prompt is empty. Give at least one token to continue.");
  const std::int64_t count = vocabulary.table.shape(0);
  for (const std::int32_t token : prompt) {
    if (token < 0 || token >= count) {
      throw InvalidArgument(
          fmt::format("generate: the prompt has the token {}. This model knows 0 to {}.", token, count - 1));
    }
  }
}

}  // namespace

Generator::Generator(const Network& network, const std::vector<std::int32_t>& prompt,
                     const SamplingOptions& options) {
  if (!(options.temperature >= 0 && std::isfinite(options.temperature))) {
    throw InvalidArgument(
        fmt::format("generate: the temperature is {}. Make it finite and at least 0.", options.temperature));
  }
  if (options.top_k < 0) {
    throw InvalidArgument(fmt::format(
        "generate: top-k is {}. Make it at least 1, or 0 to draw among all tokens.", options.top_k));
  }
  if (const auto* gpt = std::get_if<Gpt>(&network.model)) {
    check_prompt(prompt, gpt->tokens);
    decoder_ = std::make_unique<GptDecoder>(*gpt, prompt, options);
  } else if (const auto* lstm = std::get_if<LstmStack>(&network.model)) {
    check_prompt(prompt, lstm->tokens);
    decoder_ = std::make_unique<LstmDecoder>(*lstm, prompt, options);
  } else {
    throw InvalidArgument("generate: this model predicts classes, not text. Use a gpt or an lstm.");
  }
}

Generator::Generator(Generator&& other) noexcept = default;
Generator& Generator::operator=(Generator&& other) noexcept = default;
Generator::~Generator() = default;

std::int32_t Generator::next() { return decoder_->next(); }
std::size_t Generator::compile_count() const { return decoder_->compile_count(); }

}  // namespace shoal::models
