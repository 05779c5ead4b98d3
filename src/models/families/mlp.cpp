#include "models/families/mlp.h"

#include <fmt/core.h>

#include "shoal/math.h"

namespace shoal::models {
namespace {

constexpr std::int64_t kEmbeddingWidth = 8;

/// `features` with a vector in the place of each category's number.
Array embed(const std::vector<nn::Embedding>& embeddings, const Array& features) {
  std::int64_t column = features.shape(1) - std::ssize(embeddings);
  Arrays parts;
  if (column > 0) parts.push_back(slice_in_dim(features, 0, column, 1));
  for (const nn::Embedding& embedding : embeddings) {
    const Array numbers = reshape(slice_in_dim(features, column, column + 1, 1), {features.shape(0)});
    parts.push_back(embedding(astype(numbers, DType::i32)));
    ++column;
  }
  return concatenate(parts, 1);
}

}  // namespace

Mlp Mlp::init(Keys& keys, const Spec& spec, std::int64_t features) {
  Mlp mlp{.layers = {}, .dropout = {spec.dropout}};
  for (const std::int64_t rows : spec.embeddings) {
    // A rare category then stays near the zeros of one that training never saw, and adds no noise.
    mlp.embeddings.push_back({zeros({rows, kEmbeddingWidth})});
    features += kEmbeddingWidth - 1;
  }
  for (const std::int64_t width : spec.hidden) {
    mlp.layers.push_back(nn::Dense::init(keys.next(), features, width, {.initializer = nn::he_normal()}));
    features = width;
  }
  mlp.layers.push_back(nn::Dense::init(keys.next(), features, spec.outputs));
  return mlp;
}

TensorSplits Mlp::splits(const std::string& path, const Spec& spec) {
  // A layer cut by columns and the next by rows make a pair that takes one sum.
  TensorSplits splits;
  for (std::size_t i = 0; i <= spec.hidden.size(); ++i) {
    const std::string layer = fmt::format("{}.layers.{}", path, i);
    i % 2 == 0 && i < spec.hidden.size() ? splits.columns(layer) : splits.rows(layer);
  }
  return splits;
}

Array Mlp::operator()(const Array& x, nn::Pass& pass) const {
  if (x.ndim() < 2) {
    throw InvalidArgument(
        fmt::format("mlp: the input has shape {}. Add a first axis for the examples.", to_string(x.shape())));
  }
  Array y = reshape(x, {x.shape(0), element_count(Shape(x.shape().begin() + 1, x.shape().end()))});
  if (!embeddings.empty()) y = embed(embeddings, y);
  for (std::size_t i = 0; i < layers.size(); ++i) {
    const NamedScope scope(fmt::format("layers.{}", i));
    y = layers[i](y);
    if (i + 1 < layers.size()) y = dropout(relu(y), pass);
  }
  return y;
}

namespace {

Network init_mlp(Keys& keys, const Spec& spec) {
  return Network::of(spec, Mlp::init(keys, spec, element_count(spec.input)));
}

TensorSplits split_mlp(const Spec& spec) { return Mlp::splits("model", spec); }

void check_linear(const Spec& spec) {
  if (spec.dropout != 0)
    throw InvalidArgument("linear: this model has no dropout. Leave it out, or use mlp.");
}

const bool kLinear = register_family({
    .kind = "linear",
    .sizes = {"embeddings"},
    .presets = {{"linear",
                 {.spec = {},
                  .recipe = {.batch = 128,
                             .epochs = 10,
                             .optimizer = OptimizerKind::sgd,
                             .learning_rate = 0.1,
                             .final_fraction = 0.1},
                  .fine_tuning_rate = 0.01}}},
    .check = check_linear,
    .init = init_mlp,
    .splits = split_mlp,
});

const bool kMlp = register_family({
    .kind = "mlp",
    .sizes = {"hidden", "embeddings"},
    .presets = {{"mlp",
                 {.spec = {.hidden = {512, 256}}, .recipe = image_recipe(10), .fine_tuning_rate = 1e-4}}},
    .init = init_mlp,
    .splits = split_mlp,
});

}  // namespace
}  // namespace shoal::models
