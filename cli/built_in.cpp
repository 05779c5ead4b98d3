#include "built_in.h"

#include <algorithm>
#include <utility>

#include <fmt/format.h>

#include "shoal/precision.h"
#include "shoal/random.h"
#include "values.h"

namespace shoal::cli {
namespace {

namespace fs = std::filesystem;

/// Below these, a shard's matrix products fall well short of the processor's rate.
constexpr std::int64_t kEfficientImages = 32;
constexpr std::int64_t kEfficientTokens = 256;

template <class Spec, class Visitor>
void for_each_field(Spec& spec, const Visitor& visit) {
  visit("kind", spec.kind);
  visit("input", spec.input);
  visit("outputs", spec.outputs);
  visit("hidden", spec.hidden);
  visit("layers", spec.layers);
  visit("heads", spec.heads);
  visit("width", spec.width);
  visit("context", spec.context);
  visit("dropout", spec.dropout);
}

std::string text_of(const std::vector<std::int64_t>& values) {
  return fmt::format("{}", fmt::join(values, ","));
}
std::string text_of(const auto& value) { return fmt::format("{}", value); }

std::int64_t count_elements(const NamedArrays& arrays) {
  std::int64_t count = 0;
  for (const auto& [name, array] : arrays) count += array.size();
  return count;
}

}  // namespace

Metadata BuiltIn::metadata() const {
  Metadata entries = of_data;
  for_each_field(spec, [&](const char* key, const auto& value) { entries[key] = text_of(value); });
  if (vocabulary) entries["vocabulary"] = vocabulary->characters();
  return entries;
}

BuiltIn BuiltIn::load(const fs::path& path, const Log& log) {
  std::error_code ignored;
  const Weights weights = fs::is_regular_file(path, ignored) ? load_weights(path) : load_run(path, log);
  if (weights.metadata.contains("shoal.checkpoint")) {
    refuse("{} is a checkpoint. Pass its run folder, which gives the newest one.", path.string());
  }
  const auto entry = [&](const char* key) {
    if (!weights.metadata.contains(key)) {
      refuse(
          "{} is not a built-in model: its metadata has no \"{}\". Pass a run of `shoal train`, or load "
          "these weights from C++.",
          path.string(), key);
    }
    return Written{weights.metadata.at(key), fmt::format("{}: {}", path.string(), key)};
  };
  BuiltIn model;
  for_each_field(model.spec, [&](const char* key, auto& value) { parse(entry(key), value); });
  if (model.spec.reads_text()) model.vocabulary.emplace(entry("vocabulary").text);
  for (const char* key : {kTableKey, kClassesKey, kHoldoutKey}) {
    if (weights.metadata.contains(key)) model.of_data[key] = weights.metadata.at(key);
  }
  if (models::parameter_count(model.spec) != count_elements(weights.arrays) ||
      (model.vocabulary && model.vocabulary->size() != model.spec.outputs)) {
    refuse("{}: the weights do not have the sizes that its metadata gives. Restore it from a copy.",
           path.string());
  }
  model.network = tree_from_named(models::Network::init(random::key(0), model.spec), weights.arrays);
  return model;
}

std::int64_t BuiltIn::efficient_examples() const {
  return spec.reads_text() ? std::max<std::int64_t>(1, kEfficientTokens / spec.context) : kEfficientImages;
}

nn::Loss loss_of(const models::Network& network, const data::Examples& batch, nn::Pass& pass) {
  const Array outputs = network(batch.inputs, pass);
  if (is_floating(batch.targets.dtype())) return nn::squared_error(outputs, batch.targets);
  if (!batch.mask.defined() || batch.mask.dtype() == DType::boolean)
    return nn::cross_entropy(outputs, batch.targets, batch.mask);
  // Class weights steer the loss alone: accuracy still counts every row once.
  nn::Loss loss = nn::cross_entropy(outputs, batch.targets);
  loss.sum = nn::cross_entropy(outputs, batch.targets, batch.mask).sum;
  return loss;
}

NetworkTrainer make_trainer(const BuiltIn& model, const models::Recipe& recipe,
                            const Computation& computation, const data::Source<data::Examples>& source,
                            TrainerOptions options) {
  if (computation.dtype != "f32" && computation.dtype != "bf16")
    refuse("--dtype is \"{}\". Choose f32 or bf16.", computation.dtype);
  const auto loss = [computation](const models::Network& network, const data::Examples& batch,
                                  nn::Pass& pass) {
    pass.remat = computation.remat;
    const auto compute = [&] { return loss_of(network, batch, pass); };
    // Validation stays f32, so that it agrees with `shoal eval`.
    return computation.dtype == "bf16" && pass.is_training() ? mixed_precision(compute)() : compute();
  };
  options.batch = recipe.batch;
  options.steps = recipe.steps;
  options.epochs = recipe.epochs;
  options.min_shard_examples = model.efficient_examples();
  options.metadata = model.metadata();
  optim::Optimizer optimizer = models::make_optimizer(recipe, total_steps(options, source.size));
  return {model.network, loss, std::move(optimizer), source, std::move(options)};
}

}  // namespace shoal::cli
