#pragma once

// Low-rank adaptation (Hu and others, 2021): a model's weights stay as they are, and each chosen nn::Dense
// learns a small product of two matrices beside its own.
//
//   const Model adapted = nn::add_lora(model, random::key(0), {.rank = 8, .layers = {"attention"}});
//   Trainer trainer(adapted, loss, optimizer, source, {.adapters_only = true});

#include <cstdint>
#include <string>
#include <vector>

#include "shoal/nn.h"

namespace shoal::nn {

struct LoraOptions {
  /// The inner size of each product. Raise it if the model has much to learn. 0 stands for no adapters.
  std::int64_t rank = 0;
  /// The product is scaled by alpha / rank. Default: 0, for twice the rank.
  double alpha = 0;
  /// A dense layer is chosen if one of these is a run of whole names in its path, as "attention", "blocks.2"
  /// and "qkv" are in "blocks.2.attention.qkv". Default: none, which like "all" chooses every one.
  std::vector<std::string> layers{};

  [[nodiscard]] double scale() const { return alpha > 0 ? alpha / static_cast<double>(rank) : 2; }
  friend bool operator==(const LoraOptions&, const LoraOptions&) = default;
};

/// Whether `path` is that of an adapter's array.
bool is_lora_path(std::string_view path);

}  // namespace shoal::nn

namespace shoal::detail {

/// By path, in the order of the tree.
using DenseLayers = std::vector<std::pair<std::string, nn::Dense*>>;

template <class Model>
DenseLayers dense_layers_of(Model& model) {
  struct Finder : PathVisitor {
    void node(nn::Dense& layer) { found.emplace_back(path, &layer); }
    DenseLayers found;
  } finder;
  walk(model, finder);
  return std::move(finder.found);
}

void add_adapters(const DenseLayers& layers, const Array& key, const nn::LoraOptions& options);
void merge_adapters(const DenseLayers& layers);

}  // namespace shoal::detail

namespace shoal::nn {

/// `model` with adapters that change nothing yet. Throws for a name in `layers` that chooses no layer.
template <class Model>
Model add_lora(Model model, const Array& key, const LoraOptions& options) {
  detail::add_adapters(detail::dense_layers_of(model), key, options);
  return model;
}

/// `model` with each adapter added to its layer's weight, which becomes f32 if it had 16 bits.
template <class Model>
Model merge_lora(Model model) {
  detail::merge_adapters(detail::dense_layers_of(model));
  return model;
}

}  // namespace shoal::nn
