#pragma once

// A model that knows nothing of meshes, except for the names of its layers and a list of what to split.

#include <cstdint>
#include <string>
#include <vector>

#include "shoal/shoal.h"

namespace example {

using shoal::Array;
namespace nn = shoal::nn;

/// Gives a token for each token of a sequence. Its output layer is its embedding.
struct Tagger {
  /// Attention, then a gated feed-forward network.
  struct Layer {
    nn::RmsNorm norm;
    nn::MultiHeadAttention attention;
    nn::Dense gate, up, down;
    SHOAL_FIELDS(norm, attention, gate, up, down)
  };

  static constexpr std::int64_t kHeads = 4;

  nn::Embedding words;
  std::vector<Layer> layers;
  /// How much of the first layer's result the output layer sees directly.
  Array shortcut;
  nn::Dropout dropout;
  SHOAL_FIELDS(words, layers, shortcut, dropout)

  static Tagger init(const Array& key, std::int64_t vocabulary, std::int64_t width, std::int64_t depth) {
    const Array keys = shoal::random::split(key, depth + 1);
    Tagger model{nn::Embedding::init(keys[depth], vocabulary, width, nn::normal(0.1)),
                 {},
                 shoal::full({}, 0.5),
                 {.rate = 0.1}};
    for (std::int64_t i = 0; i < depth; ++i) {
      const Array own = shoal::random::split(keys[i], 4);
      model.layers.push_back({nn::RmsNorm::init(width), nn::MultiHeadAttention::init(own[0], width, kHeads),
                              nn::Dense::init(own[1], width, 2 * width),
                              nn::Dense::init(own[2], width, 2 * width),
                              nn::Dense::init(own[3], 2 * width, width)});
    }
    return model;
  }

  /// Between `gate` and `up` and `down`, the features stay split.
  static shoal::TensorSplits splits() {
    return shoal::TensorSplits()
        .vocabulary("words")
        .heads("layers.*.attention", kHeads)
        .columns("layers.*.gate")
        .columns("layers.*.up")
        .rows("layers.*.down");
  }

  static nn::Loss loss(const Tagger& model, const shoal::data::Examples& batch, nn::Pass& pass) {
    Array x = model.words(batch.inputs);
    Array early;
    for (std::size_t i = 0; i < model.layers.size(); ++i) {
      // A pipeline is cut between these scopes.
      const shoal::NamedScope scope("layer" + std::to_string(i));
      const Layer& layer = model.layers[i];
      x = x + layer.attention(layer.norm(x));
      x = x + layer.down(model.dropout(sigmoid(layer.gate(x)) * layer.up(x), pass));
      if (i == 0) early = x;
    }
    return nn::cross_entropy(model.words.attend(x + model.shortcut * early), batch.targets, batch.mask);
  }
};

}  // namespace example
