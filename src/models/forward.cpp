// The forward passes of the built-in models.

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
  Array x = images.ndim() == 3 ? expand_dims(images, 3) : images;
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
      return y + dropout(block.contract(gelu(block.expand(block.mlp_norm(y)))), pass);
    });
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
  State last;
  Array x = tokens(ids);
  for (std::size_t i = 0; i < layers.size(); ++i) {
    const NamedScope scope = element_scope("layers", i);
    auto [state, outputs] = run_block(pass, [&] { return layers[i](x, initial[i]); });
    last.push_back(std::move(state));
    x = dropout(outputs, pass);
  }
  return {std::move(last), head(x)};
}

Array Network::operator()(const Array& inputs, nn::Pass& pass) const {
  const bool reads_images = std::holds_alternative<Mlp>(model) || std::holds_alternative<Cnn>(model);
  const bool scale = reads_images && inputs.dtype() == DType::u8;
  const Array x = scale ? astype(inputs, DType::f32) * (1.0 / 255) : inputs;
  return std::visit([&](const auto& forward) { return forward(x, pass); }, model);
}

}  // namespace shoal::models
