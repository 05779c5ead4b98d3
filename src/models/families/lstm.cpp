#include <algorithm>
#include <tuple>

#include "shoal/math.h"
#include "shoal/model_family.h"

namespace shoal::models {
namespace {

/// The lengths of the chunks in which `time` steps go through a pipeline.
Shape chunk_lengths(std::int64_t time, int stages) {
  // More would keep the stages busier, but make the products that span a chunk too small.
  constexpr std::int64_t kPerStage = 4;
  const std::int64_t count = stages == 1 ? 1 : std::clamp<std::int64_t>(time, 1, kPerStage * stages);
  Shape lengths(count, time / count);
  std::fill_n(lengths.begin(), time % count, time / count + 1);
  return lengths;
}

/// Stacked LSTMs that predict the next token. In a pipeline, each layer works on one chunk of time while the
/// layer above it works on the one before.
struct LstmStack {
  using State = std::vector<nn::Lstm::State>;

  nn::Embedding tokens;
  std::vector<nn::Lstm> layers;
  nn::Dense head;
  /// Applied to the outputs of each layer.
  nn::Dropout dropout{};
  SHOAL_FIELDS(tokens, layers, head, dropout)

  /// Tokens [batch, time] to logits [batch, time, vocabulary].
  Array operator()(const Array& ids, nn::Pass& pass) const {
    State state = zero_state(ids.shape(0));
    return advance(ids, state, pass);
  }

  [[nodiscard]] State zero_state(std::int64_t batch) const {
    State state;
    for (const nn::Lstm& layer : layers) state.push_back(layer.zero_state(batch));
    return state;
  }

  Array advance(const Array& ids, State& state, nn::Pass& pass) const {
    const Shape lengths = chunk_lengths(ids.shape(1), pass.stages);
    const auto chunks = [&](const Array& x) {
      return lengths.size() == 1 ? Arrays{x} : split_sizes(x, lengths, 1);
    };
    // Dropout is drawn for the whole sequence, so that it does not depend on the chunks.
    std::vector<Arrays> scales;
    for (std::size_t i = 0; dropout.rate != 0 && pass.is_training() && i < layers.size(); ++i) {
      const Array& weight = layers[i].recurrent.weight;
      scales.push_back(
          chunks(dropout(ones({ids.shape(0), ids.shape(1), weight.shape(0)}, weight.dtype()), pass)));
    }
    Arrays sequence = chunks(tokens(ids));
    for (std::size_t chunk = 0; chunk < sequence.size(); ++chunk) {
      Array& x = sequence[chunk];
      for (std::size_t i = 0; i < layers.size(); ++i) {
        std::tie(state[i], x) = run_block("layers", i, pass, [&] { return layers[i](x, state[i]); });
        const NamedScope scope("layers." + std::to_string(i));
        if (!scales.empty()) x = x * scales[i][chunk];
      }
    }
    return head(concatenate(sequence, 1));
  }

  [[nodiscard]] State empty_cache(std::int64_t batch, std::int64_t /*capacity*/) const {
    return zero_state(batch);
  }

  Array extend(const Array& ids, const Array& /*positions*/, State& state) const {
    nn::Pass pass = nn::Pass::evaluation();
    return last_in_time(advance(ids, state, pass));
  }
};

Network init_lstm(Keys& keys, const Spec& spec) {
  LstmStack lstm{.tokens = nn::Embedding::init(keys.next(), spec.outputs, spec.width),
                 .layers = {},
                 .head = nn::Dense::init(keys.next(), spec.width, spec.outputs),
                 .dropout = {spec.dropout}};
  for (std::int64_t i = 0; i < spec.layers; ++i) {
    lstm.layers.push_back(nn::Lstm::init(keys.next(), spec.width, spec.width));
  }
  return Network::of(spec, lstm);
}

/// The recurrence stays whole: it would take an exchange at every step in time.
TensorSplits split_lstm(const Spec& /*spec*/) {
  return TensorSplits().vocabulary("model.tokens").columns("model.layers.*.input").columns("model.head");
}

const bool kLstm = register_family({
    .kind = "lstm",
    .inputs = Inputs::tokens,
    .sizes = {"layers", "width"},
    .presets = {{"lstm",
                 {.spec = {.layers = 2, .width = 256, .context = 64},
                  .recipe = text_recipe(16, 2000, 3e-3, 0.99),
                  .fine_tuning_rate = 3e-4}}},
    .init = init_lstm,
    .splits = split_lstm,
});

}  // namespace
}  // namespace shoal::models
