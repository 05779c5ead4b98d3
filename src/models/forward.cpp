// The forward passes of the built-in models.

#include <algorithm>
#include <cstddef>
#include <string>
#include <string_view>
#include <utility>

#include <fmt/core.h>

#include "shoal/autodiff.h"
#include "shoal/error.h"
#include "shoal/jit.h"
#include "shoal/manipulation.h"
#include "shoal/math.h"
#include "shoal/models.h"

namespace shoal::models {
namespace {

void check_tokens(std::string_view model, const Array& ids) {
  if (!is_integer(ids.dtype()) || ids.ndim() != 2) {
    throw InvalidArgument(fmt::format("{}: the input is {} {}. Give integer tokens as [batch, time].", model,
                                      name_of(ids.dtype()), to_string(ids.shape())));
  }
}

/// Named as the parameters' paths are, so that a printed program reads like the checkpoint.
NamedScope element_scope(const std::string& field, std::size_t index) {
  return NamedScope(field + '.' + std::to_string(index));
}

template <class Block>
auto run_block(const nn::Pass& pass, const Block& block) {
  return pass.remat ? remat(block)() : block();
}

Array feed_forward(const Gpt::Block& block, const Array& x) {
  return block.contract(gelu(block.expand(block.mlp_norm(x))));
}

/// The lengths of the stretches in which `time` steps go through a pipeline.
Shape stretches_of(std::int64_t time, int stages) {
  // More would keep the stages busier, but make the products that span a stretch too small.
  constexpr std::int64_t kPerStage = 4;
  const std::int64_t count = stages == 1 ? 1 : std::clamp<std::int64_t>(time, 1, kPerStage * stages);
  Shape lengths(count, time / count);
  std::fill_n(lengths.begin(), time % count, time / count + 1);
  return lengths;
}

}  // namespace

Array Mlp::operator()(const Array& x, nn::Pass& pass) const {
  if (x.ndim() < 2) {
    throw InvalidArgument(
        fmt::format("mlp: the input has shape {}. Add a first axis for the examples.", to_string(x.shape())));
  }
  Array y = reshape(x, {x.shape(0), element_count(Shape(x.shape().begin() + 1, x.shape().end()))});
  for (std::size_t i = 0; i < layers.size(); ++i) {
    const NamedScope scope = element_scope("layers", i);
    y = layers[i](y);
    if (i + 1 < layers.size()) y = dropout(relu(y), pass);
  }
  return y;
}

Array Cnn::operator()(const Array& images, nn::Pass& pass) const {
  Array x = split_across_tensor_axis(images.ndim() == 3 ? expand_dims(images, 3) : images, /*axis=*/1);
  for (std::size_t i = 0; i < stages.size(); ++i) {
    const NamedScope scope = element_scope("stages", i);
    x = run_block(pass, [&] { return max_pool(relu(stages[i](x))); });
  }
  const NamedScope scope("head");
  return head(x, pass);
}

Array Gpt::features(const Array& ids, nn::Pass& pass) const {
  check_tokens("gpt", ids);
  const std::int64_t context = positions.table.shape(0);
  if (ids.shape(1) > context) {
    throw InvalidArgument(
        fmt::format("gpt: the sequences have {} tokens, but the context is {}. Cut them to that length.",
                    ids.shape(1), context));
  }
  Array x = dropout(tokens(ids) + slice_in_dim(positions.table, 0, ids.shape(1)), pass);
  for (std::size_t i = 0; i < blocks.size(); ++i) {
    const NamedScope scope = element_scope("blocks", i);
    const Block& block = blocks[i];
    x = run_block(pass, [&] {
      const Array y = x + dropout(block.attention(block.attention_norm(x), {.causal = true}), pass);
      return y + dropout(feed_forward(block, y), pass);
    });
  }
  return norm(x);
}

Gpt::Cache Gpt::empty_cache(std::int64_t batch) const {
  Cache cache;
  for (const Block& block : blocks)
    cache.push_back(block.attention.empty_cache(batch, positions.table.shape(0)));
  return cache;
}

Array Gpt::extend(const Array& ids, const Array& start, Cache& cache) const {
  check_tokens("gpt", ids);
  Array x = tokens(ids) + positions(start + arange(ids.shape(1)));
  for (std::size_t i = 0; i < blocks.size(); ++i) {
    x = x + blocks[i].attention.extend(blocks[i].attention_norm(x), start, cache.at(i));
    x = x + feed_forward(blocks[i], x);
  }
  return norm(x);
}

LstmStack::State LstmStack::zero_state(std::int64_t batch) const {
  State state;
  for (const nn::Lstm& layer : layers) state.push_back(layer.zero_state(batch));
  return state;
}

Array LstmStack::operator()(const Array& ids, nn::Pass& pass) const {
  check_tokens("lstm", ids);
  return (*this)(ids, zero_state(ids.shape(0)), pass).second;
}

std::pair<LstmStack::State, Array> LstmStack::operator()(const Array& ids, const State& initial,
                                                         nn::Pass& pass) const {
  check_tokens("lstm", ids);
  if (initial.size() != layers.size()) {
    throw InvalidArgument(
        fmt::format("lstm: the state is for {} layers, but the model has {}. Start from zero_state.",
                    initial.size(), layers.size()));
  }
  const Shape lengths = stretches_of(ids.shape(1), pass.stages);
  const auto stretches = [&](const Array& x) {
    return lengths.size() == 1 ? Arrays{x} : split_sizes(x, lengths, 1);
  };
  // Dropout is drawn for the whole sequence, so that it does not depend on the stretches.
  std::vector<Arrays> scales;
  for (std::size_t i = 0; dropout.rate != 0 && pass.is_training() && i < layers.size(); ++i) {
    const Array& weight = layers[i].recurrent.weight;
    scales.push_back(
        stretches(dropout(ones({ids.shape(0), ids.shape(1), weight.shape(0)}, weight.dtype()), pass)));
  }
  State state = initial;
  Arrays sequence = stretches(tokens(ids));
  for (std::size_t stretch = 0; stretch < sequence.size(); ++stretch) {
    Array& x = sequence[stretch];
    for (std::size_t i = 0; i < layers.size(); ++i) {
      const NamedScope scope = element_scope("layers", i);
      std::tie(state[i], x) = run_block(pass, [&] { return layers[i](x, state[i]); });
      if (!scales.empty()) x = x * scales[i][stretch];
    }
  }
  return {std::move(state), head(concatenate(sequence, 1))};
}

Array Network::operator()(const Array& inputs, nn::Pass& pass) const {
  const bool reads_images = std::holds_alternative<Mlp>(model) || std::holds_alternative<Cnn>(model);
  const bool scale = reads_images && inputs.dtype() == DType::u8;
  const Array x = scale ? astype(inputs, DType::f32) * (1.0 / 255) : inputs;
  return std::visit([&](const auto& forward) { return forward(x, pass); }, model);
}

}  // namespace shoal::models
