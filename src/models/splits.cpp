// How the built-in models are cut along the tensor axis.

#include <string>

#include "shoal/models.h"

namespace shoal::models {
namespace {

/// A layer cut by columns and the next by rows make a pair that takes one sum.
TensorSplits dense_pairs(const std::string& path, std::size_t count) {
  TensorSplits splits;
  for (std::size_t i = 0; i < count; ++i) {
    const std::string layer = path + std::to_string(i);
    i % 2 == 0 && i + 1 < count ? splits.columns(layer) : splits.rows(layer);
  }
  return splits;
}

}  // namespace

TensorSplits tensor_splits(const Spec& spec) {
  if (spec.kind == "gpt") {
    return TensorSplits()
        .vocabulary("model.tokens")
        .heads("model.blocks.*.attention", spec.heads)
        .columns("model.blocks.*.expand")
        .rows("model.blocks.*.contract");
  }
  // The recurrence stays whole: it would take an exchange at every step in time.
  if (spec.kind == "lstm")
    return TensorSplits().vocabulary("model.tokens").columns("model.layers.*.input").columns("model.head");
  // The cnn splits its images itself.
  return dense_pairs(spec.kind == "cnn" ? "model.head.layers." : "model.layers.", spec.hidden.size() + 1);
}

}  // namespace shoal::models
