#pragma once

// The dense layers that the families linear and mlp are, and that others end in.

#include <string>
#include <vector>

#include "shoal/model_family.h"

namespace shoal::models {

/// Dense layers with ReLU between them, over the flattened example. With one layer it is the linear model.
struct Mlp {
  std::vector<nn::Dense> layers;
  nn::Dropout dropout{};
  /// See `Spec::embeddings`.
  std::vector<nn::Embedding> embeddings{};
  SHOAL_FIELDS(layers, dropout, embeddings)

  /// From that many features, through `spec.hidden`, to `spec.outputs`.
  static Mlp init(Keys& keys, const Spec& spec, std::int64_t features);
  /// For one at `path`.
  static TensorSplits splits(const std::string& path, const Spec& spec);

  Array operator()(const Array& x, nn::Pass& pass) const;
};

}  // namespace shoal::models
