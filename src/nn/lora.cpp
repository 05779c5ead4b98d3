#include "shoal/lora.h"

#include <algorithm>
#include <cmath>

#include "base/fail.h"
#include "base/text.h"
#include "nn/checks.h"
#include "shoal/manipulation.h"
#include "shoal/math.h"
#include "shoal/random.h"

namespace shoal {
namespace {

bool has_run_of_names(const std::string& path, const std::string& names) {
  return names == "all" || ('.' + path + '.').find('.' + names + '.') != std::string::npos;
}

void check_choice(const detail::DenseLayers& layers, const nn::LoraOptions& options) {
  nn::check_size("LoRA", "the rank", options.rank);
  if (!(options.alpha >= 0 && std::isfinite(options.alpha)))
    detail::fail("LoRA: alpha is {}. Make it positive, or 0 for twice the rank.", options.alpha);
  if (layers.empty()) detail::fail("LoRA: the model has no nn::Dense to adapt. Train its own weights.");
  for (const std::string& names : options.layers) {
    if (std::ranges::any_of(layers, [&](const auto& layer) { return has_run_of_names(layer.first, names); }))
      continue;
    constexpr std::size_t kListed = 8;
    detail::fail("LoRA: no dense layer has \"{}\" in its path. Use names from paths such as {}.", names,
                 detail::join(std::span(layers).first(std::min(layers.size(), kListed)),
                              [](const auto& layer) { return layer.first; }));
  }
}

}  // namespace

bool nn::is_lora_path(std::string_view path) {
  const std::string dotted = '.' + std::string(path);
  return dotted.ends_with(".lora.a") || dotted.ends_with(".lora.b");
}

void detail::add_adapters(const DenseLayers& layers, const Array& key, const nn::LoraOptions& options) {
  check_choice(layers, options);
  int number = 0;
  for (const auto& entry : layers) {
    const auto chooses = [&](const std::string& names) { return has_run_of_names(entry.first, names); };
    if (!options.layers.empty() && std::ranges::none_of(options.layers, chooses)) continue;
    nn::Dense& layer = *entry.second;
    if (layer.lora) fail("LoRA: {} has an adapter already. Call merge_lora first.", entry.first);
    const std::int64_t inputs = layer.weight.shape(0);
    // The variance is that of PEFT's first weights, so that its learning rates carry over.
    const nn::Initializer draw = nn::normal(1 / std::sqrt(3 * static_cast<double>(inputs)));
    layer.lora = nn::LowRank{draw(random::fold_in(key, number++), {inputs, options.rank}),
                             zeros({options.rank, layer.weight.shape(1)}), options.scale()};
  }
}

void detail::merge_adapters(const DenseLayers& layers) {
  for (const auto& [path, layer] : layers) {
    if (const std::optional<nn::LowRank> lora = std::exchange(layer->lora, std::nullopt))
      layer->weight = layer->weight + matmul(lora->a * lora->scale, lora->b);
  }
}

}  // namespace shoal
