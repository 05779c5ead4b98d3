// The first weights of the built-in models.

#include <cmath>
#include <cstdint>
#include <utility>

#include "shoal/math.h"
#include "shoal/models.h"
#include "shoal/random.h"

namespace shoal::models {
namespace {

/// A new key on every call.
class Keys {
 public:
  explicit Keys(Array key) : key_(std::move(key)) {}
  Array next() { return random::fold_in(key_, drawn_++); }

 private:
  Array key_;
  int drawn_ = 0;
};

Mlp make_mlp(Keys& keys, const Spec& spec, std::int64_t features) {
  Mlp mlp{.layers = {}, .dropout = {spec.dropout}};
  for (const std::int64_t width : spec.hidden) {
    mlp.layers.push_back(nn::Dense::init(keys.next(), features, width, {.initializer = nn::he_normal()}));
    features = width;
  }
  mlp.layers.push_back(nn::Dense::init(keys.next(), features, spec.outputs));
  return mlp;
}

Cnn make_cnn(Keys& keys, const Spec& spec) {
  Cnn cnn;
  std::int64_t channels = spec.input.size() == 3 ? spec.input[2] : 1;
  for (std::int64_t stage = 0; stage < spec.layers; ++stage) {
    const std::int64_t outputs = spec.width << stage;
    cnn.stages.push_back(nn::Conv::init(keys.next(), channels, outputs, {3, 3}, {.padding = Padding::same()},
                                        {.initializer = nn::he_normal()}));
    channels = outputs;
  }
  cnn.head = make_mlp(keys, spec, (spec.input[0] >> spec.layers) * (spec.input[1] >> spec.layers) * channels);
  return cnn;
}

Gpt make_gpt(Keys& keys, const Spec& spec) {
  const std::int64_t width = spec.width;
  const nn::WeightOptions small{.initializer = nn::normal(0.02)};
  // Each block adds to the residual stream twice; this keeps the stream's scale independent of the depth.
  const double residual_scale = 1 / std::sqrt(2 * static_cast<double>(spec.layers));
  Gpt gpt{.tokens = nn::Embedding::init(keys.next(), spec.outputs, width, small.initializer),
          .positions = nn::Embedding::init(keys.next(), spec.context, width, small.initializer),
          .blocks = {},
          .norm = nn::LayerNorm::init(width),
          .dropout = {spec.dropout}};
  for (std::int64_t i = 0; i < spec.layers; ++i) {
    Gpt::Block block{.attention_norm = nn::LayerNorm::init(width),
                     .attention = nn::MultiHeadAttention::init(keys.next(), width, spec.heads, small),
                     .mlp_norm = nn::LayerNorm::init(width),
                     .expand = nn::Dense::init(keys.next(), width, 4 * width, small),
                     .contract = nn::Dense::init(keys.next(), 4 * width, width, small)};
    block.attention.output.weight = block.attention.output.weight * residual_scale;
    block.contract.weight = block.contract.weight * residual_scale;
    gpt.blocks.push_back(std::move(block));
  }
  return gpt;
}

LstmStack make_lstm(Keys& keys, const Spec& spec) {
  LstmStack lstm{.tokens = nn::Embedding::init(keys.next(), spec.outputs, spec.width),
                 .layers = {},
                 .head = nn::Dense::init(keys.next(), spec.width, spec.outputs),
                 .dropout = {spec.dropout}};
  for (std::int64_t i = 0; i < spec.layers; ++i) {
    lstm.layers.push_back(nn::Lstm::init(keys.next(), spec.width, spec.width));
  }
  return lstm;
}

}  // namespace

Network Network::init(const Array& key, const Spec& spec) {
  validate(spec);
  Keys keys(key);
  if (spec.kind == "cnn") return {make_cnn(keys, spec)};
  if (spec.kind == "gpt") return {make_gpt(keys, spec)};
  if (spec.kind == "lstm") return {make_lstm(keys, spec)};
  return {make_mlp(keys, spec, element_count(spec.input))};
}

}  // namespace shoal::models
